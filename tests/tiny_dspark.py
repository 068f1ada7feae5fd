"""Tiny DSpark drafters made by `speculators`, and what its training pass computes with them."""

from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from tiny import SIZES, randomized
from transformers import AutoModelForCausalLM, Qwen3Config

VOCAB_SIZE = 64  # that of tiny.save_target
ROPE = {"rope_type": "default", "rope_theta": 77.0}


class Pass(NamedTuple):
    logits: torch.Tensor  # [anchors, drafts, draft vocabulary]
    loss: torch.Tensor


def save_speculator(folder, target, kind="dspark", vocabulary=None, **arguments):
    """4 slots. It has 2 layers and reads 1 of the target's, so that no reader can take one count for the other."""
    import speculators

    layers = Qwen3Config(**SIZES, rope_parameters=ROPE, num_hidden_layers=2, vocab_size=VOCAB_SIZE)
    own = {"draft_vocab_size": len(vocabulary or range(VOCAB_SIZE)), "block_size": 4, "mask_token_id": 63}
    own |= {"verifier_name_or_path": str(target), "target_layer_ids": [2], "draft_attn_impl": "eager", "markov_rank": 8}
    if vocabulary:
        own["d2t"] = torch.tensor(vocabulary) - torch.arange(len(vocabulary))
        own["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(vocabulary))
    model_class = speculators.SpeculatorModel.registry[kind]
    model = randomized(lambda: model_class.from_training_args(layers, **own | arguments), 2)
    for borrowed in (model.lm_head, model.verifier_lm_head, model.verifier_norm):
        borrowed.weight.data.fill_(torch.nan)  # so that it is the target's again
    model.load_verifier_weights()
    model.save_pretrained(folder)
    return model.eval()


def load_speculator(folder):
    import speculators

    config = speculators.SpeculatorModelConfig.from_pretrained(Path(folder))
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained(Path(folder), config=config).eval()


def their_pass(model, target, tokens, anchors, loss="kl_div"):
    """On one sequence, with the anchors at the given indices."""
    from speculators.losses import resolve_loss_config
    from speculators.models import dflash, dspark

    reference, ids = AutoModelForCausalLM.from_pretrained(target).model, torch.tensor([[*tokens, *[0] * 8]])
    reference.norm = torch.nn.Identity()  # speculators applies it
    with torch.no_grad():
        states = reference(ids, output_hidden_states=True).hidden_states
    features = torch.cat([states[layer] for layer in model.config.aux_hidden_state_layer_ids], dim=-1)
    chosen = torch.tensor(anchors), torch.ones(len(anchors), dtype=torch.bool)
    core = dspark.core if isinstance(model, dspark.DSparkDraftModel) else dflash.core
    with (
        patch.object(dflash.core, "select_anchors", return_value=chosen),
        patch.object(core, "compute_metrics", wraps=core.compute_metrics) as metrics,
        torch.compiler.set_stance("force_eager"),
    ):
        losses = {"loss_config": resolve_loss_config(loss, "eager")}
        losses["tv_loss_fn"] = resolve_loss_config("tv", "eager")["tv"][0]
        masks = torch.ones_like(ids), states[-1], torch.zeros_like(ids)
        _, total, _ = model(features, ids, *masks, max_anchors=len(anchors), **losses)
    logits = metrics.call_args.args[0].view(len(anchors), model.block_size, -1).detach()
    return Pass(logits if model.config.sample_from_anchor else logits[:, 1:], total)
