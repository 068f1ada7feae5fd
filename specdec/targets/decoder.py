"""The decoder that the families share. The config says of each layer whether it attends or is a Gated DeltaNet."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from specdec.cache.pages import CacheLayout, KVCache
from specdec.cache.recurrent import RECURRENT_CACHES, HybridCache, RecurrentCache, SavedStates, ScanCache
from specdec.layers.attention import Attention, PagedAttention
from specdec.layers.delta import GatedDeltaNet
from specdec.layers.fusion import load_weights
from specdec.layers.linear import Linear
from specdec.layers.mixture import Mixture
from specdec.layers.mlp import MLP
from specdec.layers.norm import RMSNorm
from specdec.ops.batch import Batch
from specdec.ops.table import Ops
from specdec.quant.layers import Execution
from specdec.targets.config import TargetConfig


class DecoderLayer(nn.Module):
    def __init__(self, config: TargetConfig, index: int, ops: Ops) -> None:
        super().__init__()
        shape, self.recurrent = config.shape, config.recurrent[index]
        in_cache = config.recurrent[:index].count(self.recurrent)  # each cache numbers only its own layers
        self.input_layernorm = RMSNorm(shape.hidden, shape.eps, ops)
        if self.recurrent:
            self.linear_attn = GatedDeltaNet(shape, in_cache, ops)
        else:
            self.self_attn = Attention(shape, in_cache, causal=True, window=config.windows[index], ops=ops)
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.eps, ops)
        is_dense = shape.experts is None or index in shape.experts.dense_layers
        self.mlp = MLP(shape, ops) if is_dense else Mixture(shape, ops)

    def forward(self, x: Tensor, residual: Tensor | None, attend: PagedAttention) -> tuple[Tensor, Tensor]:
        """The layer's output is the sum of the two results; the next norm adds them."""
        if self.recurrent:
            assert isinstance(attend.cache, HybridCache)
            x, residual = self.input_layernorm(x, residual, self.linear_attn.in_proj.input_format)
            x = self.linear_attn(x, attend.cache.recurrent, attend.batch)
        else:
            x, residual = self.input_layernorm(x, residual, self.self_attn.input_format)
            x = self.self_attn(x, attend)
        x, residual = self.post_attention_layernorm(x, residual, self.mlp.input_format)
        return self.mlp(x), residual


class Decoder(nn.Module):
    why_no_graphs: str | None = None
    has_plain_logits = True  # whether `finish_logits` changes nothing
    execution = Execution()  # of its quantized layers, and of its drafter's

    def __init__(self, config: TargetConfig, ops: Ops) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.embed_tokens = nn.Embedding(config.vocab_size, config.shape.hidden)
        self.layers = nn.ModuleList(DecoderLayer(config, index, ops) for index in range(config.layers))
        self.norm = RMSNorm(config.shape.hidden, config.shape.eps, ops)
        self.lm_head = Linear(config.shape.hidden, config.vocab_size, bias=False)

    def forward(
        self, x: Tensor, batch: Batch, cache: KVCache, feature_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Embeddings [N, H] to the final normed states [N, H] and the features [N, len(feature_layers) * H]."""
        attend = PagedAttention(self.ops, cache, batch, self.config.rotary(batch.positions, self.ops))
        parts: dict[int, tuple[Tensor, Tensor | None]] = {}
        residual = None
        for index, layer in enumerate(self.layers):
            x, residual = layer(x, residual, attend)
            if index in feature_layers:  # a step adds them all in one launch; a prompt's would take much memory
                parts[index] = (self.ops.join_features([(x, residual)]), None) if batch.is_prefill else (x, residual)
        hidden, _ = self.norm(x, residual)
        # transformers hands the last layer's output out normed, and drafters are trained on that.
        parts[len(self.layers) - 1] = hidden, None
        return hidden, self.ops.join_features([parts[i] for i in feature_layers]) if feature_layers else hidden[:, :0]

    def finish_logits(self, logits: Tensor, tokens: list[int] | None = None) -> Tensor:
        """From what `lm_head` gives, for all tokens or for those listed, to the target's logits."""
        return logits

    @property
    def graph_safe(self) -> bool:
        return self.why_no_graphs is None

    def rehearsal(self) -> AbstractContextManager[None]:
        """Around a step that is about to be captured. It raises an error if the capture would fail."""
        return nullcontext()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        load_weights(dict(self.named_parameters()), self.config.shape, tensors, self.config.name)

    def new_cache(self, layout: CacheLayout) -> KVCache:
        sizes = self.config.attention_layers, self.config.shape.kv_heads, self.config.shape.head_dim
        return HybridCache(layout, *sizes, self.states(layout)) if self.config.is_hybrid else KVCache(layout, *sizes)

    @property
    def cached_per_token(self) -> int:
        return self.config.attention_layers * self.config.shape.cached_per_token

    def bytes_per_slot(self, layout: CacheLayout) -> int:
        """What a request takes in the cache beside its pages."""
        return self.states(replace(layout, device=torch.device("meta"))).bytes_per_slot if self.config.is_hybrid else 0

    def bytes_per_saved_state(self, layout: CacheLayout) -> int:
        assert self.config.shape.delta is not None
        one = SavedStates(self.states(replace(layout, device=torch.device("meta"))), self.config.shape.delta, 1)
        return one.states.nbytes + one.histories.nbytes

    def states(self, layout: CacheLayout) -> RecurrentCache:
        config, kind = self.config, ScanCache if layout.exact else RECURRENT_CACHES[layout.recurrent_cache]
        assert config.shape.delta is not None
        return kind(layout, sum(config.recurrent), config.shape.delta, layout.window, self.ops)
