"""Times quantized GEMMs, and the ops that write their inputs, on random values in Qwen3.5-4B's shapes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.bench.profile import time_layers
from specdec.errors import require, require_choice
from specdec.keys import defaults
from specdec.ops.batch import Batch
from specdec.ops.formats import InputFormat, Quantized
from specdec.ops.table import Ops, choose_ops
from specdec.quant.layers import check_device
from specdec.quant.rounding import round_to_nearest

HIDDEN, INNER, WINDOW, CONTEXT = 2560, 9216, 16, 2048
# How many of each the body has, with their output and input widths
MATRICES = {
    "in_proj": (24, 12352, HIDDEN),
    "qkv_proj": (8, 10240, HIDDEN),
    "o_proj": (32, HIDDEN, 4096),
    "gate_up_proj": (32, 2 * INNER, HIDDEN),
    "down_proj": (32, HIDDEN, INNER),
}
GEMMS = ("bf16", "fp8", "fp8_weights", "nvfp4_weights", "nvfp4", "torch_bf16", "torch_fp8_unscaled")
DEFAULTS = defaults("bench")["quantized"]


@dataclass
class QuantizedSettings:
    rows: list[int] = field(default_factory=DEFAULTS["rows"].copy)
    gemms: list[str] = field(default_factory=DEFAULTS["gemms"].copy)
    launches: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        whole = self.rows and all(rows > 0 and rows % WINDOW == 0 for rows in self.rows)
        require(whole, f"quantized.rows must list multiples of {WINDOW}, as in [16,128].")
        require(self.gemms, f"quantized.gemms is empty: list some of {', '.join(GEMMS)}.")
        for name in self.gemms:
            require_choice("A GEMM", name, GEMMS)
        for launch in self.launches:
            require(
                len(launch) == 6
                and min(launch) > 0
                and all(size.bit_count() == 1 for size in launch[:4])
                and min(launch[0], launch[1], launch[2] // 4) >= 16,
                f"quantized.launches has {launch}: give [tokens,channels,depth,warps,stages,programs], such as "
                "[16,64,128,4,6,396]. The first four are powers of two, and depth is 64 or more.",
            )


def time_gemms(settings: QuantizedSettings, device: torch.device) -> list[dict[str, Any]]:
    """Microseconds for all the body's matrices of each kind, and for all 128. Each has its own weight."""
    from triton.runtime.errors import OutOfResources

    from specdec.ops.quantized_linear.kernel import Launch

    ops, results = kernel_ops(device), []
    for gemm in settings.gemms:
        weights = {kind: random_weights(gemm, *sizes, device) for kind, sizes in MATRICES.items()}
        launches = [Launch(*sizes) for sizes in settings.launches] if not gemm.endswith(("bf16", "unscaled")) else []
        for rows in settings.rows:
            for launch in (None, *launches):
                try:
                    times = {kind: time_kind(gemm, rows, each, launch, ops) for kind, each in weights.items()}
                except OutOfResources:
                    times = dict.fromkeys(weights, float("inf"))
                named = "default" if launch is None else ",".join(map(str, launch))
                row = {"gemm": gemm, "rows": rows, "launch": named} | times | {"microseconds": sum(times.values())}
                results.append({key: "too large" if value == float("inf") else value for key, value in row.items()})
    return results


def random_weights(gemm: str, count: int, channels: int, depth: int, device: torch.device) -> list:
    weight = torch.randn(channels, depth, dtype=torch.bfloat16, device=device)
    if gemm.endswith("bf16"):
        return [weight.clone() for _ in range(count)]
    matrix = round_to_nearest(weight, "fp8" if "fp8" in gemm else "nvfp4")
    tensors = {name: value for name, value in vars(matrix).items() if isinstance(value, Tensor)}
    copies: list[dict[str, Any]] = [{name: x.clone() for name, x in tensors.items()} for _ in range(count)]
    return [replace(matrix, **copy) for copy in copies]


def time_kind(gemm: str, rows: int, weights: list, launch: object, ops: Ops) -> float:
    device = weights[0].device if gemm.endswith("bf16") else weights[0].codes.device
    plain = torch.randn(rows, weights[0].shape[1], dtype=torch.bfloat16, device=device)
    x = ops.quantize(plain, input_formats(device).get("fp8" if gemm == "torch_fp8_unscaled" else gemm))
    one = torch.ones((), device=device)

    def run(layer: int) -> Tensor:
        if gemm == "bf16":
            return ops.linear(plain, weights[layer], None)
        if gemm == "torch_bf16":
            return F.linear(plain, weights[layer])
        if gemm == "torch_fp8_unscaled":  # the library's floor: the token and channel scales are left out
            assert isinstance(x, Quantized)
            return torch._scaled_mm(x.codes, weights[layer].codes.T, one, one, out_dtype=torch.bfloat16)
        return ops.quantized_linear(x, weights[layer], None, launch)

    return time_layers(run, len(weights)) * len(weights)


def time_fusions(settings: QuantizedSettings, device: torch.device, layers: int = 32) -> list[dict[str, Any]]:
    """Microseconds of each producer: with a plain result, with a pass that rounds it, and fused."""
    ops, results = kernel_ops(device), []
    for rows in settings.rows:
        for name, produce in producers(ops, rows, device).items():
            for format, into in input_formats(device).items():
                runs = {"plain": (None, None), "unfused": (None, into), "fused": (into, None)}
                times = {key: time_layers(partial(chain, ops, produce, *run), layers) for key, run in runs.items()}
                results.append({"producer": name, "format": format, "rows": rows} | times)
    return results


def chain(ops: Ops, produce: Callable, inside: InputFormat | None, after: InputFormat | None, _layer: int) -> object:
    return ops.quantize(produce(into=inside), after)


def producers(ops: Ops, rows: int, device: torch.device) -> dict[str, Callable]:
    """The layers share their inputs, since in a model these were just written and are in the L2 cache."""
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, gain, residual = random(rows, HIDDEN), random(HIDDEN), random(rows, HIDDEN).float()
    edges, none = torch.arange(rows // WINDOW + 1, device=device), torch.empty(0)
    pages = torch.arange(rows // WINDOW * CONTEXT // 64, device=device).view(rows // WINDOW, -1)
    batch = Batch(edges[:-1], edges[:-1] * 0 + CONTEXT - WINDOW, edges * WINDOW, WINDOW, none, none, none, pages, 64)
    q, gate, cache = random(rows, 16, 256), random(rows, 16, 256), random(2, pages.numel() * 64, 4, 256)
    return {
        "add_norm": lambda into: ops.add_norm(x, residual, gain, 1e-6, into)[0],
        "silu_mul": partial(ops.silu_mul, random(rows, 2 * INNER)),
        "gated_norm": partial(ops.gated_norm, random(rows, 32, 128), random(rows, 4096), random(128), 1e-6),
        "attention": partial(ops.attention, q, cache[0], cache[1], batch, True, None, gate),
        "local_conv": partial(ops.local_conv, x, random(2, HIDDEN), random(rows, 2, HIDDEN // 16), WINDOW),
    }


def input_formats(device: torch.device) -> dict[str, InputFormat]:
    return {"fp8": InputFormat(), "nvfp4": InputFormat(torch.full((1,), 0.01, device=device))}


def kernel_ops(device: torch.device) -> Ops:
    ops = choose_ops("auto", device, torch.bfloat16)
    check_device(device, ops)
    return ops
