"""An evaluation's result, for people."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from specdec.errors import SpecdecError
from specdec.evaluation.acceptance import is_untypical
from specdec.evaluation.differences import MOST_WIDENING


def print_summary(result: dict[str, Any], path: Path) -> None:
    table = Table(box=box.SIMPLE, show_header=False)
    low, high = result["acceptance_interval"]
    table.add_row("Acceptance length", f"{result['acceptance_length']:.2f} (95% interval {low:.2f} to {high:.2f})")
    if trained := result.get("on_training_prompts"):
        low, high = trained["acceptance_interval"]
        figure = f"{trained['acceptance_length']:.2f} ({low:.2f} to {high:.2f})"
        table.add_row("On training prompts", f"{figure}. {trained['advice']}")
    if (draft := result.get("draft", "chain")) != "chain":
        trees = f"{result['drafts_per_step']:.0f} drafts a step"
        table.add_row(f"Draft: {draft}", trees if draft == "tree" else "acceptance is the chain's, speed the choice's")
    for aid in filter(result.get, ("lookup", "recycle")):
        table.add_row(aid.capitalize(), "on, so the figures are not the drafter's alone")
    if loops := result["loops"]:
        with_loops = result["acceptance_length_with_loops"]
        table.add_row("Loops", f"{loops}, left out; {with_loops:.2f} with them" if loops < result["prompts"] else "all")
    table.add_row("Kept, by position", " ".join(f"{share:.0%}" for share in result["acceptance_by_position"]))
    for speed in result["speeds"]:
        slow, fast = (speed[kind]["tokens_per_second"] for kind in ("plain", "speculative"))
        rates = f"{slow:,.0f} to {fast:,.0f} tokens/s per request; {speed['end_to_end_speedup']:.2f}x with prefill"
        table.add_row(f"Speed-up, batch {speed['batch_size']}", f"{speed['speedup'] or 0:.2f}x ({rates})")
    if doubt := timing_doubt(result):
        table.add_row("", doubt)
    if hints := result.get("hints"):
        gains = "".join(f"; {speed['speedup'] or 0:.2f}x at batch {speed['batch_size']}" for speed in hints["speeds"])
        table.add_row("With hints", f"acceptance length {hints['acceptance_length']:.2f}{gains}")
    if theirs := result["transformers_tokens_per_second"]:
        table.add_row("transformers, batch 1", f"{theirs:,.1f} tokens/s")
    table.add_row("Identical outputs", f"{result['identical']} of {result['prompts']}")
    if result.get("exact"):
        table.add_row("Exact decoding", f"{len(result['differences'])} outputs differ, timed runs included")
    elif differences := result["differences"]:
        ties, widest = sum(d["near_tie"] for d in differences), max(d["logit_gap"] or 0 for d in differences)
        table.add_row(
            "Near-ties", f"{ties} of {len(differences)} differences, timed runs included; widest {widest:.3f}"
        )
    for row in quantization_rows(result.get("quantization")):
        table.add_row(*row)
    table.add_row("Measured on", f"{result['device']}, {result['dtype']}")
    table.add_row("Details", str(path))
    Console(markup=False, highlight=False, emoji=False).print(table)


def timing_doubt(result: dict[str, Any]) -> str | None:
    timed, whole = result["speeds"][0]["acceptance_length"], result["acceptance_length"]
    if not is_untypical(timed, whole, result["draft"]):
        return None
    return f"The timed prompts keep {timed:.2f} tokens a step, and all {whole:.2f}: raise evaluate.timed_prompts."


def quantization_rows(found: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    if found is None:
        return
    if found["target"]:
        yield "Quantized target", f"{found['target']}. Lossless means equal to its own plain decoding."
    if (format := found.get("cache_format", "bf16")) != "bf16":
        yield "Target's cache", f"{format}. Lossless means equal to plain decoding with such a cache."
    cache = found.get("drafter_cache_format", "bf16")
    yield "Drafter's formats", f"{found['drafter_format']} layers, {found['drafter_head_format']} head, {cache} cache"
    if old := found["original"]:
        text = f"text similarity {old['text_similarity']:.3f}, {old['identical']} identical"
        yield "Against the original", f"{text}; its acceptance length is {old['acceptance_length'] or 0:.2f}"


def require_lossless(result: dict[str, Any]) -> None:
    for found in result["differences"]:
        if not found["near_tie"]:
            where = f"{found['name']} leaves plain decoding at token {found['index']}"
            raise SpecdecError(f"Decoding was not lossless: {where}, {fault_of(found, result)}")


def fault_of(found: dict[str, Any], result: dict[str, Any]) -> str:
    """Why the difference is a fault, and what to do about it."""
    report, gap, bound = "Report this fault with eval.json.", found["logit_gap"], found["bound"]
    if result.get("exact"):
        return f"and exact decoding allows no difference. {report}"
    if found["plain_token"] is None or found["speculative_token"] is None:
        return f"where it ends wrongly. {report}"
    if gap is None or bound is None:
        return f"where the target cannot write that token. {report}"
    why = f"where the logit gap {gap:.3g} is no near-tie: the bound is {bound:.3g}. {report}"
    if result["dtype"] == "bfloat16" and gap <= MOST_WIDENING * bound:
        why += " At a rare place, BF16's rounding alone goes so far. On a GPU, engine.exact=true decodes without it."
    return why
