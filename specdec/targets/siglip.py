"""SigLIP's encoder on our ops, with the weights of transformers' modules."""

from typing import Any

import torch
from torch import Tensor, nn

from specdec.ops.table import Ops


class SiglipLayer:
    """Seven kernels: the biases, GELU and the residual sums are all part of the products."""

    def __init__(self, layer: Any, ops: Ops) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv_weight = joined([projection.weight for projection in projections])
        self.qkv_bias = joined([projection.bias for projection in projections])
        self.norm1, self.norm2, self.out_proj = layer.layer_norm1, layer.layer_norm2, attention.out_proj
        self.fc1, self.fc2 = mlp.fc1, mlp.fc2
        self.other_activation = None if mlp.config.hidden_act == "gelu_pytorch_tanh" else mlp.activation_fn
        self.ops, self.heads = ops, attention.num_heads

    def __call__(self, hidden: Tensor) -> None:
        """Adds to hidden [tiles, patches, width] in place."""
        ops, rows = self.ops, hidden.flatten(0, 1)
        qkv = ops.vision_linear(normed(rows, self.norm1, ops), self.qkv_weight, self.qkv_bias)
        attended = ops.vision_attention(qkv.view(*hidden.shape[:2], 3, self.heads, -1))
        ops.vision_linear(attended, self.out_proj.weight, self.out_proj.bias, add_to=rows)
        gelu = self.other_activation is None
        inner = ops.vision_linear(normed(rows, self.norm2, ops), self.fc1.weight, self.fc1.bias, gelu=gelu)
        if self.other_activation is not None:
            inner = self.other_activation(inner)
        ops.vision_linear(inner, self.fc2.weight, self.fc2.bias, add_to=rows)


class Siglip:
    def __init__(self, model: Any, side: int, ops: Ops) -> None:
        """`model` is transformers' with its weights loaded, and `side` that of a tile in pixels."""
        self.patch_embedding, self.norm = model.embeddings.patch_embedding, model.post_layernorm
        self.positions = read_positions(model, side)
        self.layers = [SiglipLayer(layer, ops) for layer in model.encoder.layers]
        self.ops, self.patch_size = ops, model.embeddings.patch_size

    def __call__(self, patches: Tensor) -> Tensor:
        """Normalized pixels [tiles, patches, 3 * patch_size**2] to [tiles, patches, width]."""
        hidden, embedding = self.positions.repeat(len(patches), 1, 1), self.patch_embedding
        rows = hidden.flatten(0, 1)
        # A convolution that sees one patch at a time is a matrix product.
        self.ops.vision_linear(patches.flatten(0, 1), embedding.weight.flatten(1), embedding.bias, add_to=rows)
        for layer in self.layers:
            layer(hidden)
        return normed(rows, self.norm, self.ops).view_as(hidden)


def joined(parameters: list[Tensor]) -> Tensor:
    """The parameters become views of it, so that nothing is stored twice."""
    whole = torch.cat(parameters)
    for parameter, view in zip(parameters, whole.chunk(len(parameters))):
        parameter.data = view
    return whole


def normed(rows: Tensor, norm: nn.LayerNorm, ops: Ops) -> Tensor:
    return ops.layer_norm(rows, norm.weight, norm.bias, norm.eps)


def read_positions(model: Any, side: int) -> Tensor:
    """A full tile's position embeddings [1, patches, width].

    transformers derives them from a mask at every call, which waits for the device. They are not always the
    table in order, since it rounds coordinates in the model's dtype, so we record what it looks up.
    """
    embeddings, patches = model.embeddings, side // model.embeddings.patch_size
    full = torch.ones(1, patches, patches, dtype=torch.bool, device=model.device)
    looked_up: list[Tensor] = []
    with embeddings.position_embedding.register_forward_hook(lambda _, ids, found: looked_up.append(found)):
        embeddings(torch.zeros(1, 3, side, side, device=model.device, dtype=model.dtype), full)
    return looked_up[0]
