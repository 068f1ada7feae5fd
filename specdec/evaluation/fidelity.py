"""How far a quantized target is from the original: token by token on the same text, and left to write on its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from importlib.util import find_spec
from statistics import fmean
from typing import Any

import torch

from specdec.data.loops import is_loop
from specdec.drafters.interface import Drafter
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.evaluation.evaluate import EvaluateSettings
from specdec.evaluation.timing import decode
from specdec.evaluation.transcripts import State, Transcripts
from specdec.ops.precision import widen
from specdec.quant.layers import describe
from specdec.sampling.params import SamplingParams
from specdec.targets.config import TargetConfig, read_target_config
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target

UNQUANTIZED: dict[str, Any] = dict.fromkeys(
    ["drafter_format", "drafter_head_format", "cache_format", "drafter_cache_format"], "bf16"
)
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


def check_original(config: TargetConfig, settings: EvaluateSettings) -> None:
    if settings.transformers and (schemes := config.quantization):
        require(
            not schemes.modelopt and find_spec("compressed_tensors"),
            f"transformers cannot load {config.name}: set evaluate.transformers=false, or install compressed-tensors.",
        )
    if settings.original is not None:
        old = read_target_config(settings.original)
        same = (old.shape, old.layers, old.vocab_size) == (config.shape, config.layers, config.vocab_size)
        require(
            same, f"evaluate.original={old.name} is not shaped like {config.name}: give the model it was made from."
        )


def describe_quantization(
    target: Target, engine: EngineSettings, original: dict[str, Any] | None
) -> dict[str, Any] | None:
    """None if nothing is quantized or compared."""
    layers, formats = describe(target.decoder), {key: getattr(engine, key) for key in UNQUANTIZED}
    if layers or original or formats != UNQUANTIZED:
        return {"target": layers, **formats, "original": original}
    return None


def compare_with_original(
    original: Target,
    drafter: Drafter,
    prompts: Sequence[EncodedPrompt],
    params: SamplingParams,
    engine: EngineSettings,
    texts: Sequence[str],
    pages: bool,
) -> dict[str, Any]:
    """`texts` are the quantized target's. The original runs with nothing rounded in the drafter or a cache."""
    settings = replace(engine.steady(), max_batch=min(engine.max_batch, len(prompts)), **UNQUANTIZED)
    outputs = decode(Engine(original, drafter, replace(settings, prefix_cache=False)), prompts, params, "Original")
    acceptance = acceptance_length(outputs, pages)
    return compare_texts([output.text for output in outputs], texts) | {"acceptance_length": acceptance}
