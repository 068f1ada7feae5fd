"""The README.md of an export."""

import shlex
from pathlib import Path
from typing import Any

from specdec.drafters.dflash.config import DFlashConfig
from specdec.drafters.dflash.launch_lines import launch_lines
from specdec.targets.config import TargetConfig


def model_card(config: DFlashConfig, target_config: TargetConfig, record: dict[str, Any]) -> str:
    """`record` is the content of export.json."""
    target, kind = record["target"], "DFlash2" if config.is_dflash2 else "DFlash"
    base = [] if Path(target).expanduser().is_dir() else [f"base_model: {target}"]
    notes, launches = launch_lines(config, target_config, record["layout"], target, "DRAFTER")
    lines = [
        *["---", *base, f"tags: [speculative-decoding, {kind.lower()}]", "---", ""],
        f"# {kind} drafter for {Path(target).name}",
        "",
        f"It drafts {config.block_size - 1} tokens at a time for `{target}`, whose embeddings and head it uses. "
        f"Layers: {len(config.layer_types)}. Target layers read, from 0: {list(config.target_layer_ids)}. "
        f"Checkpoint layout: `{record['layout']}`.",
        *["", "## Acceptance", "", *acceptance_lines(record["measured"]), "", "## Use", ""],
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


def acceptance_lines(measured: dict[str, Any] | None) -> list[str]:
    if measured is None:
        return ["Not measured."]
    (low, high), sampling = measured["acceptance_interval"], measured["sampling"]
    unseen = "that it was not trained on" if measured["held_out"] else "that it may have been trained on"
    loops = "all, and they are counted" if measured["loops"] == measured["prompts"] else measured["loops"]
    return [
        "Measured on these files by specdec's engine, with the target's full head. "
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
