"""What evaluation says of quantization: the formats in use, and their effect beside the original target."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from specdec.engine.engine import Engine
from specdec.engine.settings import EngineSettings
from specdec.errors import require
from specdec.evaluation.fidelity import acceptance_length, compare_texts
from specdec.evaluation.timing import decode
from specdec.jobs.drafters import DrafterSource
from specdec.jobs.job import Job
from specdec.quant.layers import describe
from specdec.targets.config import read_target_config
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import load_target


def check_original(job: Job) -> None:
    config, settings = job.frontend.config, job.settings.evaluate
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
    job: Job, engine: EngineSettings, drafter: DrafterSource, prompts: Sequence[EncodedPrompt], result: dict[str, Any]
) -> dict[str, Any] | None:
    """None if nothing is quantized or compared. The original runs with the drafter as it was trained."""
    name, layers = job.settings.evaluate.original, describe(job.target(job.decoding_dtype).decoder)
    formats = {key: getattr(engine, key) for key in ("drafter_format", "drafter_head_format")}
    if name is None:
        return {"target": layers, **formats, "original": None} if layers or {*formats.values()} != {"bf16"} else None
    target = load_target(name, job.device, job.decoding_dtype, job.settings.target.backend)
    size = min(engine.max_batch, len(prompts))
    settings = replace(engine.steady(), max_batch=size, drafter_format="bf16", drafter_head_format="bf16")
    outputs = decode(Engine(target, drafter.new(), settings), prompts, job.params, "Original")
    texts = compare_texts([output.text for output in outputs], [output["text"] for output in result["outputs"]])
    original = {"path": name, **texts, "acceptance_length": acceptance_length(outputs, job.has_pages)}
    return {"target": layers, **formats, "original": original}
