"""Whether a drafter lacks data or steps, from its acceptance on training prompts beside that on held-out ones."""

import math
from collections.abc import Sequence
from typing import Any

from specdec.data.loops import is_loop
from specdec.engine.engine import Engine
from specdec.evaluation.acceptance import FEWEST_PROMPTS, measure_acceptance
from specdec.evaluation.timing import decode
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt

# As shares of the held-out acceptance length
WIDE_GAP = 0.1  # from here on, the drafter has learnt its training prompts by heart
WIDEST_DOUBT = 0.3  # a gap that may be this wide is not known to be narrow


def on_training_prompts(
    engine: Engine, prompts: Sequence[EncodedPrompt], params: SamplingParams, held_out: dict[str, Any]
) -> dict[str, Any] | None:
    """`held_out` is the evaluation's result. None if no response took a step."""
    outputs = decode(engine, prompts, params, "Training prompts")
    drafted = [(output, prompt) for output, prompt in zip(outputs, prompts, strict=True) if output.step_lengths]
    counted = [pair for pair in drafted if not is_loop(pair[0].token_ids, pair[1].tiles is not None)] or drafted
    if not counted:
        return None
    found = measure_acceptance([output.step_lengths for output, _ in counted], held_out["block_size"])
    trained = {"prompts": len(counted), "acceptance_length": found.length, "acceptance_interval": found.interval}
    return trained | better_buy(trained, held_out)


def better_buy(trained: dict[str, Any], held_out: dict[str, Any]) -> dict[str, Any]:
    gap = trained["acceptance_length"] / held_out["acceptance_length"] - 1
    margins = [(high - low) / 2 for low, high in (each["acceptance_interval"] for each in (trained, held_out))]
    noise = math.hypot(*margins) / held_out["acceptance_length"]
    has_enough = min(trained["prompts"], held_out["prompts"]) >= FEWEST_PROMPTS
    if has_enough and gap > max(WIDE_GAP, noise):
        buy, advice = "data", f"Acceptance is {gap:.0%} higher on training prompts, so more data is the better buy."
    elif has_enough and gap + noise < WIDEST_DOUBT:
        buy, advice = "steps", "Acceptance is about the same on training prompts, so more steps are the better buy."
    else:
        buy, advice = None, "The prompts are too few to tell whether data or steps are lacking: raise data.held_out."
    return {"better_buy": buy, "advice": advice}
