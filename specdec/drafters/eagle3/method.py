"""EAGLE-3 in training: from each anchor it drafts along the true tokens, on its own states, as it will in decoding."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from specdec.drafters.checkpoint import Checkpoint, host_copies
from specdec.drafters.eagle3.attention import RoundAttention, Rows
from specdec.drafters.eagle3.checkpoint import Eagle3Checkpoint
from specdec.drafters.eagle3.config import FLAGS, Eagle3Config, usual_layers
from specdec.drafters.eagle3.drafter import Eagle3Drafter
from specdec.drafters.eagle3.model import Eagle3
from specdec.drafters.losses import TokenLosses
from specdec.drafters.trainable import Method, TrainingBatch
from specdec.drafters.vocabulary import Softmax
from specdec.keys import defaults
from specdec.layers.fusion import split_projections
from specdec.ops.table import load_ops

OPTIONS = defaults("drafter/eagle3")["options"]
KEY_GAIN = 1.5  # over PyTorch's first weights. With heads of 64, a row then scores about 6 more for itself


@dataclass(kw_only=True)
class Eagle3Method(Method):
    norm_before_fc: bool = OPTIONS["norm_before_fc"]
    fc_norm: bool = OPTIONS["fc_norm"]
    norm_before_residual: bool = OPTIONS["norm_before_residual"]
    norm_output: bool = OPTIONS["norm_output"]
    qk_norm: bool = OPTIONS["qk_norm"]

    checkpoint_class = Eagle3Checkpoint
    graph_safe = True

    def __post_init__(self) -> None:
        start = self.start
        self.config = self.new_config() if start is None else replace(start.config, block_size=self.block_size)

    @cached_property
    def feature_layers(self) -> tuple[int, ...]:
        usual = usual_layers(self.target.layers)
        is_open = self.start is None and not self.settings.target_layer_ids
        fits = self.settings.feature_layers == len(usual) and usual[0] < usual[1] < usual[2]
        return usual if is_open and fits else tuple(super().feature_layers)

    def new_config(self) -> Eagle3Config:
        settings, target = self.settings, self.target
        sliding, full = settings.sliding_layers, settings.layers - settings.sliding_layers
        return Eagle3Config(
            shape=replace(settings.layer_shape(target.shape), qk_norm=self.qk_norm),
            windows=(settings.sliding_window,) * sliding + (None,) * full,
            vocab_size=target.vocab_size,
            max_positions=target.max_positions,
            rope_parameters={"rope_type": "default", "rope_theta": settings.rope_theta or target.rotary.theta},
            block_size=self.block_size,
            target_layer_ids=self.feature_layers,
            target_hidden_size=target.shape.hidden,
            **{flag: getattr(self, flag) for flag in FLAGS},
        )

    def model(self) -> Eagle3:
        return Eagle3(self.config, load_ops("reference"))  # the references are differentiable

    def drafter(self, checkpoint: Checkpoint) -> Eagle3Drafter:
        return Eagle3Drafter(checkpoint)

    def initialize(self, model: Any) -> None:
        setup, start = self.setup, self.start
        self.input_scales = self.scales_after_norms(setup.channel_scales)
        self.own: dict[str, Tensor] = {}  # a published drafter's embeddings and head, which stay as they are
        if not isinstance(start, Eagle3Checkpoint):
            first_weights(model, setup.target.decoder.norm.weight)
            return
        start.check_copies(setup.target)
        start.fill(model)
        model.fc.weight /= self.input_scales
        self.own = start.own_weights(setup.target)
        if "lm_head" in self.own:
            setup.vocabulary = start.vocabulary
            setup.softmax = Softmax(setup.softmax.full_head, start.vocabulary, samples=False)
            setup.softmax.own_head = self.own["lm_head"]

    def scales_after_norms(self, channel_scales: Tensor) -> Tensor:
        """[n * H] that bring each of `fc`'s inputs to about unit size. A norm leaves a few channels far larger."""
        squares = channel_scales**-2
        if self.config.fc_norm or self.config.norm_before_fc:
            squares = squares / (squares.mean(dim=1, keepdim=True) if self.config.fc_norm else squares.mean())
        return squares.rsqrt().flatten()

    def states(self, model: Any, batch: TrainingBatch) -> Tensor:
        """[A, T - 1, H], which the head reads. The context's rows need no rounds: they are only looked at."""
        embedding, rounds = self.own.get("embed_tokens", self.setup.embedding), self.block_size - 1
        states = model.fc(model.normed(self.features(batch)) * self.input_scales)
        rows = Rows(batch, rounds, model.rotary)
        attend = RoundAttention(rows, slice(0, rows.context), {})
        model.remember(embedding[batch.next_tokens].to(states.dtype), states, attend, attend.write)
        states, results = states[batch.anchor_rows - 1], []
        for index, embeddings in enumerate(embedding[batch.blocks.T[:rounds].clamp(min=0)].to(states.dtype)):
            attend = RoundAttention(rows, rows.of_round(index), attend.tables)
            hidden, states = model(embeddings, states, attend)
            results.append(hidden)
        return torch.stack(results, dim=1)

    def loss(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        return self.block_loss(self.states(model, batch), batch)

    def token_losses(self, states: Tensor, batch: TrainingBatch, top_k: int = 1) -> TokenLosses:
        """A head of the drafter's own may lack a label, which it then has no chance to draft and cannot learn."""
        result, softmax = super().token_losses(states, batch, top_k), self.setup.softmax
        if softmax.own_head is None:
            return result
        lacking = softmax.token_of_column[softmax.column_of_token[batch.labels]] != batch.labels
        losses = result.losses * ~lacking if self.setup.settings.loss == "cross_entropy" else result.losses
        return result._replace(losses=losses, cross_entropy=result.cross_entropy.masked_fill(lacking, torch.inf))

    def parts(self, model: Any) -> list[nn.Module]:
        return list(model.layers)

    def compile(self, model: nn.Module) -> None:
        """Nothing is compiled. A round has few rows, and the step's CUDA graph already spares it the launches."""

    def checkpoint(self, model: nn.Module, dtype: torch.dtype) -> Eagle3Checkpoint:
        setup, tensors = self.setup, split_projections(model.state_dict(), self.config.shape)
        tensors["fc.weight"] = tensors["fc.weight"] * self.input_scales
        rows = {"embed_tokens": None, "lm_head": setup.vocabulary}
        copies = {name: (rows[name], weight) for name, weight in host_copies(self.own, dtype).items()}
        checkpoint = Eagle3Checkpoint(self.config, host_copies(tensors, dtype), setup.vocabulary, copies=copies)
        return checkpoint if setup.vocabulary is None else checkpoint.with_copies(setup.target)


def first_weights(model: Any, final_norm: Tensor) -> None:
    """Every sublayer starts by adding nothing, and a row by looking mostly at itself, as its queries equal its keys.

    Attention is the only way in for a row's token, which the drafter would otherwise first have to find.
    """
    model.norm.weight.copy_(final_norm)  # the scale that the head is used to
    for layer in model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    shape = model.config.shape
    q, k, _ = model.layers[0].self_attn.qkv_proj.weight.split(shape.qkv_sizes)
    k *= KEY_GAIN
    q.view(shape.kv_heads, shape.heads // shape.kv_heads, -1).copy_(k.view(shape.kv_heads, 1, -1))
