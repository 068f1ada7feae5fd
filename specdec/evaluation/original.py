"""What evaluation says of quantization: the formats in use, and their effect beside the original target."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from specdec.drafters.interface import Drafter
from specdec.engine.engine import Engine
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.evaluation.evaluate import EvaluateSettings
from specdec.evaluation.fidelity import acceptance_length, compare_texts
from specdec.evaluation.timing import decode
from specdec.quant.layers import describe
from specdec.sampling.params import SamplingParams
from specdec.targets.config import TargetConfig, read_target_config
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target

UNQUANTIZED_DRAFTER: dict[str, Any] = {"drafter_format": "bf16", "drafter_head_format": "bf16"}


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
    layers, formats = describe(target.decoder), {key: getattr(engine, key) for key in UNQUANTIZED_DRAFTER}
    if layers or original or formats != UNQUANTIZED_DRAFTER:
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
    """`texts` are the quantized target's. The original runs with the drafter as it was trained."""
    settings = replace(engine.steady(), max_batch=min(engine.max_batch, len(prompts)), **UNQUANTIZED_DRAFTER)
    outputs = decode(Engine(original, drafter, settings), prompts, params, "Original")
    acceptance = acceptance_length(outputs, pages)
    return compare_texts([output.text for output in outputs], texts) | {"acceptance_length": acceptance}
