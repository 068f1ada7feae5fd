"""Decoding under the clock: ours, and transformers' for comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from time import perf_counter
from typing import Any

import torch

from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.hardware import synchronize
from specdec.progress import progress_bar
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target
from specdec.targets.weights import read_model


@dataclass
class Speed:
    tokens_per_second: float  # per request, from its first token to its last
    latency: float  # mean seconds from a prompt to its last token, with prefill and the vision tower
    prompts_per_second: float


@dataclass
class Decoded:
    """What evaluation needs of an `Output`, in the types that JSON holds."""

    text: str
    finish_reason: str
    token_ids: list[int]
    step_lengths: list[int]
    step_drafts: list[int]
    refused_ids: list[int | None]
    added_at: float
    first_token_at: float
    last_token_at: float

    @staticmethod
    def json_of(output: Output) -> dict[str, Any]:
        return {field.name: getattr(output, field.name) for field in fields(Decoded)}


def decode(
    engine: Engine,
    prompts: Sequence[EncodedPrompt],
    params: SamplingParams,
    label: str,
    numbers: Sequence[int] | None = None,
) -> list[Output]:
    """The outputs of a warmed engine, whose clock readings can be trusted. A prompt's number decides its seed."""
    for hints in {bool(prompt.hint) for prompt in prompts}:
        engine.warm_up(params, hints=hints)
    engine.generate([replace(prompts[0], tiles=None)], replace(params, max_tokens=min(params.max_tokens, 3)))
    outputs = {}
    with progress_bar(label, len(prompts)) as advance:
        for index, output in engine.stream(prompts, map(params.for_request, numbers or range(len(prompts)))):
            if output.finish_reason is not None:
                outputs[index] = output
                advance("")
    return [outputs[index] for index in range(len(prompts))]


def speed_of(outputs: Sequence[Output | Decoded]) -> Speed:
    tokens = sum(len(output.token_ids) - 1 for output in outputs)
    decoding = sum(output.last_token_at - output.first_token_at for output in outputs)
    latency = sum(output.last_token_at - output.added_at for output in outputs) / len(outputs)
    wall = max(output.last_token_at for output in outputs) - min(output.added_at for output in outputs)
    return Speed(tokens / decoding if tokens else 0.0, latency, len(outputs) / wall)


def transformers_speed(target: Target, prompt: EncodedPrompt, tokens: int = 64) -> float:
    """Tokens per second of `generate` with its default settings at batch 1, prefill aside: the best of three."""
    target.config.family.prepare_transformers(target.device)
    model = read_model(target.config, target.dtype, target.config.reads_images, attention=None).to(target.device)
    ids = torch.tensor([prompt.token_ids], device=target.device)  # a decode step costs the same without the image

    def seconds(count: int) -> float:
        start, length = perf_counter(), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **length)
        synchronize(target.device)
        return perf_counter() - start

    whole = min(seconds(1 + tokens) for _ in range(3))
    return tokens / (whole - min(seconds(1) for _ in range(3)))
