"""Loads a generic target, and serves it only once it has given on our cache what it gives in transformers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from specdec.cache.pages import CacheLayout
from specdec.errors import SpecdecError, first_line, require
from specdec.layers.linear import prepack
from specdec.ops.batch import Batch, locate
from specdec.ops.precision import widen
from specdec.ops.table import Ops, load_ops
from specdec.targets.config import TargetConfig
from specdec.targets.generic import GenericDecoder
from specdec.targets.generic_attention import IMPLEMENTATION, GenericCache
from specdec.targets.generic_swaps import swap_in, swap_out
from specdec.targets.weights import read_model

log = logging.getLogger(__name__)

TRIAL_LENGTH = 12
TRIAL_PASSES = [((0, 5), (0, 9)), ((5, 12), (9, 12))]  # the pieces of two sequences that each pass reads
TRIAL_STEPS = [((0, 1),), ((0, 4), (0, 4))]  # a token, and two windows
PAGE_SIZE = 64  # the engine's default, so that kernels compile once for both
TOLERANCE = 1e-3  # of a token's state, relative to its length


def load_generic(config: TargetConfig, ops: Ops, device: torch.device, dtype: torch.dtype) -> GenericDecoder:
    log.info("%s runs on transformers' layers, since %s", config.name, config.why_generic)
    model = read_model(config, dtype).to(device).eval().requires_grad_(False)
    try:
        decoder = GenericDecoder(config, load_ops("reference"), model)
        with torch.no_grad():
            swaps_agree = run_trial(decoder, model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a family's code may fail in any way on a mask or a batch that it does not expect
        raise SpecdecError(
            f"{config.name} is a {config.source.model_type!r} model that cannot be decoded on a paged cache "
            f"({first_line(error)}): use a model made of plain attention layers."
        ) from error
    decoder.ops = ops
    if swaps_agree:
        swap_in(decoder.body, ops)
    prepack(decoder.lm_head, ops)
    if device.type == "cuda" and ops.backend != "reference":
        try_steps(decoder)
    return decoder


def run_trial(decoder: GenericDecoder, model: Any) -> bool:
    """Two sequences, side by side and in pieces, against each whole and alone under transformers' eager attention.

    That shows any state or mixing of tokens outside attention, and any mask, position or logit that we get wrong.
    Returns whether the model passed with our ops swapped in, or only with its own.
    """
    config, device = decoder.config, decoder.lm_head.weight.device
    draws = torch.randint(config.vocab_size, (2, TRIAL_LENGTH), generator=torch.Generator().manual_seed(0))
    tokens = draws.to(device)
    with widened(model):
        references = [model(input_ids=row[None], output_hidden_states=True, use_cache=False) for row in tokens]
    states = torch.stack([torch.cat(reference.hidden_states[1:]).transpose(0, 1) for reference in references])
    logits = torch.cat([reference.logits for reference in references])
    require(states.shape[2:] == (config.layers, config.shape.hidden), "its layers give states of another shape")

    require(model._can_set_attn_implementation(), "it does not use transformers' attention interface")
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        swap_in(decoder.body, decoder.ops)
        with widened(model):
            compare(decoder, tokens, states, logits)
        return True
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a family may call a module in a way that the probes did not try
        reason = first_line(error)
    swap_out(decoder.body)
    with widened(model):
        compare(decoder, tokens, states, logits)
    log.warning("%s keeps transformers' slower ops, since it fails the trial with ours (%s)", config.name, reason)
    return False


def compare(decoder: GenericDecoder, tokens: Tensor, states: Tensor, logits: Tensor) -> None:
    """With transformers' states [2, L, layers, H] and logits [2, L, V] for tokens [2, L]."""
    layers, cache = range(decoder.config.layers), GenericCache(trial_layout(decoder), shapes=[])
    for pieces in TRIAL_PASSES:
        batch = trial_batch(pieces, tokens.device)
        at = batch.cells // PAGE_SIZE, batch.indices
        hidden, features = decoder(tokens[at], batch, cache, layers)
        require(cache.keys, "it does not use transformers' attention interface")
        require(
            agree(features.unflatten(1, (len(layers), -1)), states[at]),
            "it keeps state, mixes tokens or counts positions outside causal attention",
        )
        # Some families take another path when no states are asked for.
        require(agree(decoder(tokens[at], batch, cache)[0], hidden), "it gives other states when it is read again")
        ours = decoder.finish_logits(decoder.lm_head(hidden))
        require(agree(ours, logits[at]), "its logits come from more than its head")
    decoder.cache_shapes = [(keys.shape[1], keys.shape[2]) for keys in cache.keys]


@torch.inference_mode()
def try_steps(decoder: GenericDecoder) -> None:
    """Decides whether the decoder's steps go into CUDA graphs, by watching some."""
    layout, decoder.why_no_graphs = trial_layout(decoder), None
    cache, device = decoder.new_cache(layout), layout.device
    with torch.cuda.device(device if device.type == "cuda" else -1), suppress(SpecdecError), decoder.rehearsal():
        for pieces in TRIAL_STEPS:
            batch = trial_batch(pieces, device)
            decoder(torch.zeros_like(batch.indices), batch, cache, [0])
    if decoder.why_no_graphs:
        log.warning(
            "%s runs without CUDA graphs, since %s. The host will bound its steps, which flatters speed-ups.",
            decoder.config.name,
            decoder.why_no_graphs,
        )


def trial_layout(decoder: GenericDecoder) -> CacheLayout:
    head = decoder.lm_head.weight
    return CacheLayout(slots=2, pages=2, page_size=PAGE_SIZE, pages_per_slot=1, device=head.device, dtype=head.dtype)


def trial_batch(pieces: tuple[tuple[int, int], ...], device: torch.device) -> Batch:
    """Sequence r has page r."""
    with device:
        slots, (starts, ends) = torch.arange(len(pieces)), torch.tensor(pieces).T
        indices, counts = torch.cat([torch.arange(*piece) for piece in pieces]), ends - starts
        offsets = torch.cat([torch.tensor([0]), counts.cumsum(0)])
    cells = locate(slots[:, None], PAGE_SIZE, slots.repeat_interleave(counts), indices)
    return Batch(slots, starts, offsets, int(counts.max()), indices, indices, cells, slots[:, None], PAGE_SIZE)


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) <= TOLERANCE * theirs.norm(dim=-1)).all())


@contextmanager
def widened(model: nn.Module) -> Iterator[None]:
    """Runs a 16-bit model in float32, where rounding hides no fault. Each layer is widened only while it runs."""
    stored = {weight: weight.data for weight in model.parameters()}
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    layers = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))

    def widen_weights(module: nn.Module, *_: object) -> None:
        for weight in module.parameters():
            weight.data = widen(stored[weight])

    def restore(module: nn.Module, *_: object) -> None:
        for weight in module.parameters():
            weight.data = stored[weight]

    with ExitStack() as on_exit:
        on_exit.callback(restore, model)
        for weight in stored.keys() - set(layers.parameters()):
            weight.data = widen(weight.data)
        for layer in layers:
            on_exit.enter_context(layer.register_forward_pre_hook(widen_weights))
            on_exit.enter_context(layer.register_forward_hook(restore))
        yield
