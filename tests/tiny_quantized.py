"""Tiny quantized checkpoints."""

from itertools import cycle

import torch

from specdec.ops.formats import InputFormat
from specdec.quant.layers import RoundedLayer, body_layers
from specdec.quant.recipe import rounded_plainly
from specdec.quant.rounding import nvfp4_scale
from specdec.quant.writing import write_checkpoint
from specdec.targets.target import load_target
from specdec.targets.weights import copy_small_files, read_weights


def save_quantized(original, folder, formats=("fp8", "nvfp4", "bf16"), head=None, activations=True):
    """The layers take turns at `formats`. Returns them as they were written."""
    target = load_target(original, "cpu", "float32")
    plain = body_layers(target.decoder) | {"lm_head": target.decoder.lm_head}
    chosen, layers = dict(zip(plain, cycle(formats))) | {"lm_head": head or "bf16"}, {}
    for name, format in chosen.items():
        if format != "bf16":
            layers[name] = rounded_plainly(plain[name].weight, format, activations)
        if format == "nvfp4" and activations:
            layers[name] = RoundedLayer(layers[name].matrix, InputFormat(nvfp4_scale(torch.tensor(30.0))))
    tensors = read_weights(target.config)
    copy_small_files(target.config, folder, tied_head="lm_head.weight" not in tensors)
    write_checkpoint(tensors, target.config.shape, layers, folder)
    return layers
