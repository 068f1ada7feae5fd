"""Whether a target's weights fit a device, from the headers of their files."""

import math

import torch

from specdec.errors import SpecdecError
from specdec.hardware import describe_device, free_bytes, release_memory
from specdec.layers.fusion import without_decoder_prefix
from specdec.layers.linear import can_prepack
from specdec.storage.hub import find_weights, read_headers, weight_files
from specdec.targets.config import TargetConfig, has_mxfp4_experts

CONVERTED = ("F64", "F32", "F16", "BF16")  # at loading; a quantized layer's codes keep their one byte


def require_room(config: TargetConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Without this, a GPU fails midway through loading, and on a CPU the system kills the process without a word."""
    needed = weight_bytes(config, device, dtype)
    if needed > free_bytes(device):
        release_memory(device)  # of a model that was dropped
    if needed <= (free := free_bytes(device)):
        return
    fixes = ["a smaller model", "a device with more free memory"]
    if not config.why_generic and config.quantization is None:
        fixes.insert(0, "an FP8 or NVFP4 checkpoint of it")
    if (halved := weight_bytes(config, device, torch.bfloat16)) <= free:
        fixes.insert(0, f"target.dtype=bfloat16 ({gibibytes(halved)})")
    holder = describe_device(device) if device.type == "cuda" else "this machine"
    raise SpecdecError(
        f"{config.name} needs {gibibytes(needed)} for its weights in {str(dtype).removeprefix('torch.')}, and "
        f"{holder} has {gibibytes(free)} free: try {', '.join(fixes[:-1])}, or {fixes[-1]}."
    )


def weight_bytes(config: TargetConfig, device: torch.device, dtype: torch.dtype) -> int:
    files = map(read_headers, weight_files(find_weights(config.base)))
    stored = {without_decoder_prefix(key): header for headers in files for key, header in headers.items()}
    packs = device.type == "cpu" and can_prepack(torch.empty(0, dtype=dtype, device=device))
    packed = ("lm_head.",) if config.why_generic else ("lm_head.", "layers.")  # these are held twice on a CPU

    def size(key: str, shape: list[int], kind: str) -> int:
        if kind == "U8" and has_mxfp4_experts(config.source):  # a byte is two weights, and the scales go into them
            return 2 * math.prod(shape) * dtype.itemsize if key.endswith("_blocks") else 0
        if kind not in CONVERTED or (config.quantization is not None and f"{key}_scale" in stored):
            return math.prod(shape)
        has_copy = packs and len(shape) == 2 and key.startswith(packed) and ".experts." not in key
        return math.prod(shape) * dtype.itemsize * (1 + has_copy)

    total = sum(size(key, *header) for key, header in stored.items() if not key.startswith("mtp."))
    if packs and "lm_head.weight" not in stored:  # a tied head has its copy too
        total += config.vocab_size * config.shape.hidden * dtype.itemsize
    return total


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
