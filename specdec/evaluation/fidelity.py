"""How far a quantized target is from the original: token by token on the same text, and left to write on its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

import torch

from specdec.data.loops import is_loop
from specdec.engine.output import Output
from specdec.evaluation.transcripts import State, Transcripts
from specdec.ops.precision import widen

LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}


@dataclass(frozen=True)
class Fidelity:
    kl: float  # nats per response token, of the quantized target from the original
    agreement: float  # the share of those tokens at which both would choose the same


class Judge:
    """Make it while the target is the original. It then measures whatever layers the target has."""

    def __init__(self, transcripts: Transcripts) -> None:
        self.transcripts, self.decoder = transcripts, transcripts.decoder
        self.head, self.states = self.decoder.lm_head, transcripts.final_states()

    def measure(self, states: list[State] | None = None, start: int = 0) -> Fidelity:
        """`states` are those before layer `start`, if nothing up to there has changed."""
        rows = max(1, LOGITS_AT_ONCE[self.states.device.type] // self.decoder.config.vocab_size)
        sums = torch.zeros(2, dtype=torch.float64, device=self.states.device)
        for old, new in zip(self.states.split(rows), self.transcripts.final_states(states, start).split(rows)):
            p, q = widen(self.head(old)).log_softmax(1), widen(self.decoder.lm_head(new)).log_softmax(1)
            sums[1] += (p.argmax(1) == q.argmax(1)).sum()
            sums[0] -= q.sub_(p).mul_(p.exp_()).sum()
        kl, agreement = (sums / len(self.states)).tolist()
        return Fidelity(max(kl, 0.0), agreement)


def text_similarity(first: str, second: str) -> float:
    """The share of their words that two texts have in common, in order."""
    return SequenceMatcher(None, re.findall(r"\w+", first), re.findall(r"\w+", second), autojunk=False).ratio()


def compare_texts(originals: Sequence[str], texts: Sequence[str]) -> dict[str, Any]:
    pairs = list(zip(originals, texts, strict=True))
    similarity = fmean(text_similarity(*pair) for pair in pairs)
    return {"text_similarity": similarity, "identical": sum(old == new for old, new in pairs)}


def acceptance_length(outputs: Sequence[Output], pages: bool = True) -> float | None:
    """Loops are left out, unless there is nothing else."""
    counted = [output for output in outputs if output.step_lengths and not is_loop(output.token_ids, pages)] or outputs
    lengths = [length for output in counted for length in output.step_lengths]
    return fmean(lengths) if lengths else None
