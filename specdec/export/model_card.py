"""The README.md of an export."""

import shlex
from pathlib import Path
from typing import Any

from specdec.drafters.exportable import Export
from specdec.export.launch_lines import launch_lines
from specdec.targets.config import TargetConfig


def model_card(export: Export, drafts: int, target_config: TargetConfig, record: dict[str, Any]) -> str:
    """`record` is the content of export.json."""
    target = record["target"]
    base = [] if Path(target).expanduser().is_dir() else [f"base_model: {target}"]
    notes, launches = launch_lines(export, drafts, target_config, target, "DRAFTER")
    lines = [
        *["---", *base, f"tags: [speculative-decoding, {export.title.lower()}]", "---", ""],
        f"# {export.title} drafter for {Path(target).name}",
        "",
        f"It drafts {drafts} tokens at a time for `{target}`, whose {export.borrows} it uses. "
        f"Layers: {export.layers}. Target layers read, from 0: {list(export.feature_layers)}. "
        f"Checkpoint layout: `{record['layout']}`.",
        *["", "## Acceptance", "", *acceptance_lines(export, record["measured"]), "", "## Use", ""],
        "Put this folder or its hub id for `DRAFTER`. The export wrote these lines and did not run them.",
        "",
        "```sh",
        *launches,
        f'specdec generate target.path={shlex.quote(target)} drafter.path=DRAFTER prompt="Hello"',
        "```",
    ]
    if notes:
        lines += ["", *(f"- {note}" for note in notes)]
    if record["cautions"]:
        lines += ["", "## Cautions", "", *(f"- {caution}" for caution in record["cautions"])]
    return "\n".join(lines) + "\n"


def acceptance_lines(export: Export, measured: dict[str, Any] | None) -> list[str]:
    if measured is None:
        return ["Not measured."]
    (low, high), sampling = measured["acceptance_interval"], measured["sampling"]
    unseen = "that it was not trained on" if measured["held_out"] else "that it may have been trained on"
    loops = "all, and they are counted" if measured["loops"] == measured["prompts"] else measured["loops"]
    head = "the target's full head" if "head" in export.borrows else "the drafter's own head"
    return [
        f"Measured on these files by specdec's engine, with {head}. "
        "Acceptance length is tokens per verify step, the target's own included.",
        "",
        "| | |",
        "|---|---|",
        f"| Acceptance length | {measured['acceptance_length']:.2f} (95% interval {low:.2f} to {high:.2f}) |",
        f"| Kept, by position | {' '.join(f'{share:.0%}' for share in measured['acceptance_by_position'])} |",
        f"| Prompts | {measured['prompts']} of {measured['data']} {unseen} |",
        f"| Sampling | temperature {sampling['temperature']}, up to {sampling['max_tokens']} tokens |",
        f"| Looping responses, left out | {loops} |",
        f"| Greedy outputs identical to plain decoding | {measured['identical']} of {measured['prompts']} |",
        f"| Device | {measured['device']}, {measured['dtype']} |",
    ]
