"""Holds every token of an output against the logits of one draftless pass over that same output."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from specdec.engine.engine import Engine
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.layers.mixture import Mixture, mixtures_of
from specdec.ops.cutoff.reference import cutoff
from specdec.ops.pick.noise import gumbel
from specdec.ops.precision import widen
from specdec.quant.layers import QuantizedLinear, quantized_layers
from specdec.sampling.params import SamplingParams
from specdec.sampling.rules import Rules, RuleTables
from specdec.sampling.sampler import SEED_RANGE
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target

PLACES_AT_ONCE = 128  # a long output's logits would take gigabytes
LEADING_TOKENS = 16
# A gap is between two logits, and the probe's differs from the run's: twice one logit's noise, and four times that.
DEVIATIONS = 8
ROUTER_TIE = 2.0**-7  # of a token's largest router logit: one or two BF16 steps


class Judge:
    def __init__(self, target: Target, settings: EngineSettings, batch: int = 1) -> None:
        self.target, self.recorder = target, FeatureRecorder([target.config.layers - 1])
        self.wide = None  # reads with keys and values that are not rounded
        if settings.cache_format != "bf16":
            self.wide = Judge(target, replace(settings, cache_format="bf16"))
        alone = replace(settings, max_batch=batch, cache_tokens=None, graphs=False, overlap=False, exact=False)
        self.engine = Engine(target, self.recorder, alone)
        rules = target.frontend.generation.rules
        self.rules = None if rules == Rules() else RuleTables(rules, target.config.vocab_size, target.device)

    def states(self, prompt: EncodedPrompt, tokens: list[int]) -> Tensor:
        """[len(tokens), H], those that the head makes each token from."""
        return self.states_of([(prompt, tokens)])[0]

    def states_of(self, outputs: Sequence[tuple[EncodedPrompt, list[int]]]) -> list[Tensor]:
        """Several outputs share a pass, since a small target's takes the host longer than the GPU."""
        wholes = [replace(prompt, token_ids=prompt.token_ids + tokens[:-1], hint=()) for prompt, tokens in outputs]
        reads = self.engine.stream(wholes, SamplingParams(1, temperature=0.0, repetition_penalty=1.0))
        states = {index: self.recorder.read(read)[-len(outputs[index][1]) :] for index, read in reads}
        return [states[index] for index in range(len(outputs))]

    def allowances(self, prompt: EncodedPrompt, tokens: list[int], states: Tensor) -> Tensor:
        """What rounded activations, FP8 keys and near-tied experts add to the bound at the last len(states) places.

        A last-bit difference between two passes can tip a value to its next 8- or 4-bit code, and that tips more in
        the next layer. The passes then differ by as much as the rounding itself moves the logits, as measured here.
        In 16 bits, such a difference can also send a token to another expert.
        """
        layers = [layer for layer in quantized_layers(self.target.decoder) if layer.rounding is not None]
        mixtures = mixtures_of(self.target.decoder) if self.target.dtype.itemsize == 2 else []
        if not (layers or mixtures or self.wide) or self.target.dtype == torch.float64:  # whose last bits tip nothing
            return torch.zeros(len(states), device=states.device)
        head, count = self.target.decoder.lm_head, min(LEADING_TOKENS, self.target.config.vocab_size)
        leading = [head(part).float().topk(count) for part in states.split(PLACES_AT_ONCE)]
        with unrounded(layers), ties_reversed(mixtures):
            again = (self.wide or self).states(prompt, tokens)[-len(states) :]
            parts = zip(leading, again.split(PLACES_AT_ONCE), strict=True)
            errors = [rounded.values - head(part).float().gather(1, rounded.indices) for rounded, part in parts]
        return DEVIATIONS * torch.cat(errors).std(1)

    def logits(self, states: Tensor) -> Tensor:
        return widen(self.target.decoder.finish_logits(self.target.decoder.lm_head(states)))

    def gaps(
        self, logits: Tensor, prompt: list[int], tokens: list[int], params: SamplingParams, bounds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """How far, in logits, each of the last N `tokens` is behind the choice at its place; and that choice.

        logits: [N, V]. bounds: [N], by which rounding may have moved a gap.
        """
        first = len(prompt) + len(tokens) - len(logits)  # the index of the first of them in the sequence
        written = torch.tensor(tokens[-len(logits) :], device=logits.device)[:, None]
        if self.rules is not None:
            logits = self.rules.along(logits, prompt + tokens, first, len(prompt))
        if params.penalizes:
            logits = penalized(logits, prompt, tokens, params)
        scores = logits
        if params.temperature:
            assert params.seed is not None
            indices, vocabulary = (torch.arange(size, device=logits.device) for size in logits.shape)
            noise = gumbel(written.new_tensor(params.seed % SEED_RANGE), first + indices[:, None], vocabulary)
            scores = logits + params.temperature * noise
        if not params.truncates:
            best, choices = scores.max(dim=1)
            return best - scores.gather(1, written)[:, 0], choices

        # Rounding can also move a token across the edge of what truncation leaves, either way.
        wide, narrow = lowest_left(logits, params, bounds), lowest_left(logits, params, -bounds)
        highest_cut = logits.masked_fill(logits >= narrow[:, None], -torch.inf).amax(dim=1)
        best = scores.masked_fill(logits <= (highest_cut + bounds)[:, None], -torch.inf).amax(dim=1)
        gaps = torch.maximum(best - scores.gather(1, written)[:, 0], wide - logits.gather(1, written)[:, 0])
        return gaps.clamp(min=0), scores.masked_fill(logits < wide[:, None], -torch.inf).argmax(dim=1)


def penalized(logits: Tensor, prompt: Sequence[int], tokens: Sequence[int], params: SamplingParams) -> Tensor:
    """The logits [N, V] of the last N `tokens`. It shares no code with the sampler, which it is to check."""
    places, size = logits.shape
    written, prompted = (torch.tensor(ids, device=logits.device) for ids in (tokens, prompt))
    counts = torch.zeros_like(logits)
    counts[0] = written[:-places].bincount(minlength=size)
    counts[1:].scatter_(1, written[-places:-1, None], 1)
    counts = counts.cumsum(dim=0)
    seen = (counts > 0) | (prompted.bincount(minlength=size) > 0)
    repeated = torch.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
    logits = torch.where(seen, repeated, logits)
    return logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)


def lowest_left(logits: Tensor, params: SamplingParams, slack: Tensor) -> Tensor:
    """The lowest logit [N] that truncation leaves, if its edge is moved outwards by slack [N] logits."""
    ones, log_odds = torch.ones_like(logits[:, 0]), (slack / params.temperature).to(logits.dtype)
    top_p, min_p = ((params.top_p * ones).logit() + log_odds).sigmoid(), ((params.min_p * ones).log() - log_odds).exp()
    return cutoff(logits, params.temperature * ones, min(params.top_k, logits.shape[1]) * ones.long(), top_p, min_p)


def head_rows(head: nn.Module, tokens: list) -> Tensor:
    """Float64 [len(tokens), H], without expanding the rest of a quantized head."""
    if not isinstance(head, QuantizedLinear):
        return head.get_parameter("weight")[tokens].double()
    return torch.cat([replace(head.matrix[token : token + 1], dtype=torch.float64).expand() for token in tokens])


@contextmanager
def unrounded(layers: list[QuantizedLinear]) -> Iterator[None]:
    formats = [layer.rounding for layer in layers]
    try:
        for layer in layers:
            layer.rounding = None
        yield
    finally:
        for layer, format in zip(layers, formats):
            layer.rounding = format


@contextmanager
def ties_reversed(mixtures: list[Mixture]) -> Iterator[None]:
    """Within this, the best expert that a token left out takes the place of one that rounding alone put ahead."""

    def favour(k: int, _router: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
        runner_up = logits.argsort(dim=1, descending=True, stable=True)[:, k : k + 1]
        return logits.scatter_add(1, runner_up, ROUTER_TIE * logits.abs().amax(1, keepdim=True))

    with ExitStack() as hooks:
        for mixture in mixtures:
            hooks.enter_context(mixture.gate.register_forward_hook(partial(favour, mixture.shape.per_token)))
        yield
