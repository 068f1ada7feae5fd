"""Loads a generic target, and serves it only once it has given on our cache what it gives in transformers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from specdec.targets.weights import read_model

log = logging.getLogger(__name__)

TRIAL_LENGTH = 12
TRIAL_PASSES = [((0, 5), (0, 9)), ((5, 12), (9, 12))]  # the pieces of two sequences that each pass reads
TOLERANCE = 1e-3  # of a token's state, relative to its length


def load_generic(config: TargetConfig, ops: Ops, device: torch.device, dtype: torch.dtype) -> GenericDecoder:
    log.info("%s runs on transformers' layers and without CUDA graphs, since %s", config.name, config.why_generic)
    model = read_model(config, dtype).to(device).eval().requires_grad_(False)
    try:
        decoder = GenericDecoder(config, load_ops("reference"), model)
        with torch.no_grad(), widened(model):
            run_trial(decoder, model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a family's code may fail in any way on a mask or a batch that it does not expect
        raise SpecdecError(
            f"{config.name} is a {config.source.model_type!r} model that cannot be decoded on a paged cache "
            f"({first_line(error)}): use a model made of plain attention layers."
        ) from error
    decoder.ops = ops
    prepack(decoder.lm_head)
    return decoder


def run_trial(decoder: GenericDecoder, model: Any) -> None:
    """Two sequences, side by side and in pieces, against each whole and alone under transformers' eager attention.

    That shows any state or mixing of tokens outside attention, and any mask, position or logit that we get wrong.
    """
    config, device, dtype = decoder.config, decoder.lm_head.weight.device, decoder.lm_head.weight.dtype
    draws = torch.randint(config.vocab_size, (2, TRIAL_LENGTH), generator=torch.Generator().manual_seed(0))
    tokens, layers = draws.to(device), range(config.layers)
    references = [model(input_ids=row[None], output_hidden_states=True, use_cache=False) for row in tokens]
    states = torch.stack([torch.cat(reference.hidden_states[1:]).transpose(0, 1) for reference in references])
    logits = torch.cat([reference.logits for reference in references])
    require(states.shape[2:] == (config.layers, config.shape.hidden), "its layers give states of another shape")

    require(model._can_set_attn_implementation(), "it does not use transformers' attention interface")
    model.set_attn_implementation(IMPLEMENTATION)
    layout = CacheLayout(slots=2, pages=2, page_size=TRIAL_LENGTH, pages_per_slot=1, device=device, dtype=dtype)
    cache = GenericCache(layout, shapes=[])
    for pieces in TRIAL_PASSES:
        batch = trial_batch(pieces, device)
        ids = tokens.flatten()[batch.cells]
        hidden, features = decoder(ids, batch, cache, layers)
        require(cache.keys, "it does not use transformers' attention interface")
        require(
            agree(features.unflatten(1, (config.layers, -1)), states.flatten(0, 1)[batch.cells]),
            "it keeps state, mixes tokens or counts positions outside causal attention",
        )
        # Some families take another path when no states are asked for.
        require(agree(decoder(ids, batch, cache)[0], hidden), "it gives other states when it is read again")
        ours = decoder.finish_logits(decoder.lm_head(hidden))
        require(agree(ours, logits.flatten(0, 1)[batch.cells]), "its logits come from more than its head")
    decoder.cache_shapes = [(keys.shape[1], keys.shape[2]) for keys in cache.keys]


def trial_batch(pieces: tuple[tuple[int, int], ...], device: torch.device) -> Batch:
    """Sequence r has page r, so a token's cell is also its index among all the trial's tokens."""
    with device:
        slots, (starts, ends) = torch.arange(len(pieces)), torch.tensor(pieces).T
        indices, counts = torch.cat([torch.arange(*piece) for piece in pieces]), ends - starts
        offsets = torch.cat([torch.tensor([0]), counts.cumsum(0)])
    cells = locate(slots[:, None], TRIAL_LENGTH, slots.repeat_interleave(counts), indices)
    return Batch(slots, starts, offsets, int(counts.max()), indices, indices, cells, slots[:, None], TRIAL_LENGTH)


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
