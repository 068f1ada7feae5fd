"""Compiles the quantized kernels for each card that is named, and looks for their instructions."""

import re
import sys

import torch
from ops.compiling import compile_for, report

from specdec.bench.quantized import input_formats, producers
from specdec.ops.attention import kernel as attention
from specdec.ops.formats import FP8, TILE, Quantized
from specdec.ops.table import load_ops

CPU, OPS, COMPILED = torch.device("cpu"), load_ops("triton"), []
ROUNDING = {"fp8": r"cvt\.rn\.satfinite\.e4m3x2\.f32", "nvfp4": r"cvt\.rn\.satfinite\.e2m1x2\.f32"}
FROM_REGISTERS = r"wgmma\.mma_async\S*bf16\.bf16 \{[^}]*\}, \{"  # the second braces are the weight
IN_FP8, IN_BF16 = r"mma\.sync\S*e4m3\.e4m3", r"mma\.sync\S*bf16\.bf16"
# Rows, the formats of the inputs and of the weights, and the instruction that multiplies them
SMALL_CARDS = [(1000, "fp8", "fp8", IN_FP8), (64, "bf16", "fp8", IN_BF16), (1000, "bf16", "nvfp4", IN_BF16)]
GEMMS = {
    89: [*SMALL_CARDS, (16, "fp8", "fp8", IN_FP8), (16, "bf16", "nvfp4", IN_BF16)],
    90: [
        (16, "fp8", "fp8", r"wgmma\.mma_async\S*e4m3\.e4m3"),
        (128, "fp8", "fp8", r"wgmma\.mma_async\S*e4m3\.e4m3"),
        (1000, "fp8", "tiled", r"wgmma\.mma_async\S*e4m3\.e4m3"),
        (16, "bf16", "nvfp4", FROM_REGISTERS),
    ],
    100: [(16, "fp8", "fp8", r"tcgen05\.mma\S*f8f6f4"), (16, "nvfp4", "nvfp4", r"tcgen05\.mma\S*mxf4nvf4")],
    120: [*SMALL_CARDS, (16, "nvfp4", "nvfp4", r"mma\.sync\S*mxf4nvf4")],
}


def look_for(instruction, case):
    compiled = COMPILED.pop()
    report(compiled, case=case, has_instruction=bool(re.search(instruction, compiled.asm["ptx"])))


def empty(rows, depth, format):
    if format == "bf16":
        return torch.empty(rows, depth, dtype=torch.bfloat16)
    if format in ("fp8", "tiled"):
        tiles = torch.empty(rows, depth // TILE) if format == "tiled" else None
        return Quantized(torch.empty(rows, depth, dtype=FP8), torch.empty(rows), None, torch.bfloat16, tiles)
    codes, blocks = torch.empty(rows, depth // 2, dtype=torch.uint8), torch.empty(rows, depth // 16, dtype=FP8)
    return Quantized(codes, torch.empty(rows), blocks, torch.bfloat16)


def main(capability):
    compile_for(capability, COMPILED.append, "(?!attention_kernel)")  # which knows nothing of quantization
    for rows, inputs, weights, instruction in GEMMS[capability]:
        OPS.quantized_linear(empty(rows, 2560, inputs), empty(10240, 2560, weights), None)
        look_for(instruction, f"{rows} rows of {inputs} by {weights}")
    format = "fp8" if capability < 100 else "nvfp4"
    calls = producers(OPS, 16, CPU) | {"quantize": lambda into: OPS.quantize(empty(16, 2560, "bf16"), into)}
    for name, produce in calls.items():
        produce(into=input_formats(CPU)[format])
        look_for(ROUNDING[format], f"{name} to {format}")


if __name__ == "__main__":
    attention.MOST_FUSED_SPLITS = attention.MAX_SPLITS
    for capability in sys.argv[1:]:
        main(int(capability))
