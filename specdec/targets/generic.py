"""Any causal LM of transformers that is made of attention layers, run by transformers' own code on our cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from specdec.cache.pages import CacheLayout, KVCache
from specdec.errors import SpecdecError
from specdec.layers.linear import Linear
from specdec.layers.norm import RMSNorm
from specdec.ops.batch import Batch
from specdec.ops.table import Ops
from specdec.targets.config import TargetConfig
from specdec.targets.decoder import Decoder
from specdec.targets.generic_attention import CausalMask, GenericCache, PagedPass
from specdec.targets.host_reads import watching

# Keys by which families scale their logits, and the power of each.
LOGIT_SCALES = {"logit_scale": 1, "output_multiplier": 1, "logits_scaling": -1}


class DeferredEmbedding(nn.Embedding):
    """Drafters read the table. The model is given the ids, since families scale, extend and reread embeddings."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens


class GenericDecoder(Decoder):
    why_no_graphs: str | None = "it is not on a GPU with our kernels"  # there, loading tries a step
    rehearsing = False

    def __init__(self, config: TargetConfig, ops: Ops, model: Any) -> None:
        nn.Module.__init__(self)
        self.config, self.ops, self.body = config, ops, model.base_model
        self.cache_shapes: list[tuple[int, int]] = []  # kv heads and head size, for each call of attention
        text, head = config.source.get_text_config(), model.get_output_embeddings()
        # Granite 4's class is a hybrid's, and would also make its recurrent layers' mask, which reads the device.
        is_plain_hybrid = text.model_type == "granitemoehybrid" and set(text.layer_types) == {"full_attention"}
        self.masks = {"full_attention": CausalMask(None)} if is_plain_hybrid else None
        self.embed_tokens = DeferredEmbedding(config.vocab_size, config.shape.hidden, device="meta")
        self.embed_tokens.weight = model.get_input_embeddings().weight
        self.lm_head = Linear(config.shape.hidden, config.vocab_size, bias=False, device="meta")
        self.lm_head.weight, self.logit_bias = head.weight, head.bias
        self.logit_cap = getattr(text, "final_logit_softcapping", None)
        self.logit_scale = 1.0
        for key, power in LOGIT_SCALES.items():
            self.logit_scale *= (getattr(text, key, None) or 1.0) ** power
        self.has_plain_logits = head.bias is None and self.logit_scale == 1 and not self.logit_cap
        self.norm = RMSNorm(config.shape.hidden, config.shape.eps, ops)  # never run: a new drafter starts from it
        self.norm.weight = nn.Parameter(final_gain(model.get_decoder(), head.weight), requires_grad=False)

    def forward(
        self, x: Tensor, batch: Batch, cache: KVCache, feature_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """`x` holds token ids [N]."""
        assert isinstance(cache, GenericCache)
        with ExitStack() as on_exit:
            faults = on_exit.enter_context(watching(x.device)) if self.rehearsing else []
            result = self.body(
                input_ids=x[None],
                # With no mask, transformers reads the positions on the host, to find where each sequence starts.
                attention_mask=self.masks or torch.ones_like(x, dtype=torch.bool)[None],
                # A window may reach past the last position. Nothing there is kept, but it must be there to look up.
                position_ids=batch.positions.clamp(max=self.config.max_positions - 1)[None],
                use_cache=False,
                return_dict=True,
                # Some releases count the embeddings as state 0 and some do not, so we ask in both ways.
                output_hidden_states=sorted({*feature_layers, *(layer + 1 for layer in feature_layers)}) or False,
                paged_pass=PagedPass(self.ops, cache, batch),
            )
        if faults:
            self.why_no_graphs = f"its step {faults[0]}"
        hidden = result.last_hidden_state[0]
        # From the end, for the same reason.
        features = [result.hidden_states[layer - self.config.layers][0].to(hidden.dtype) for layer in feature_layers]
        return hidden, torch.cat([hidden[:, :0], *features], dim=1)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """A family may take another path at another size, and a capture that fails can leave CUDA unusable."""
        self.rehearsing = True
        try:
            yield
        finally:
            self.rehearsing = False
        if self.why_no_graphs:
            raise SpecdecError(
                f"{self.config.name} cannot run in a CUDA graph, since {self.why_no_graphs}: set engine.graphs=false."
            )

    def finish_logits(self, logits: Tensor, tokens: list[int] | None = None) -> Tensor:
        if self.logit_bias is not None:
            logits = logits + (self.logit_bias if tokens is None else self.logit_bias[tokens])
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return torch.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits

    def new_cache(self, layout: CacheLayout) -> KVCache:
        return GenericCache(layout, self.cache_shapes)

    @property
    def cached_per_token(self) -> int:
        return sum(2 * kv_heads * head_dim for kv_heads, head_dim in self.cache_shapes)


def final_gain(decoder: nn.Module, head: Tensor) -> Tensor:
    """What the last norm multiplies each channel by [H], whether it stores that, or 1 less, or nothing."""
    norms = [module for module in decoder.children() if "Norm" in type(module).__name__]
    norms = [norm for norm in norms if all(weight.shape == head.shape[1:] for weight in norm.parameters())]
    signs = 1 - 2 * (torch.arange(head.shape[1], device=head.device) % 2).to(head.dtype)[None, None]
    return ((norms[-1](signs) - norms[-1](-signs)) * signs / 2)[0, 0].to(head.dtype) if norms else signs[0, 0].abs()
