"""Compiles, for each card that is named, the kernels whose size or settings depend on the card."""

import os
import sys
from functools import partial
from unittest.mock import patch

import torch
from ops.cards import CARDS, pretend
from ops.compiling import call_attention, compile_for, report
from ops.delta_cases import delta_inputs, rows_batch

from specdec.ops.delta import DeltaShape
from specdec.ops.delta_prefill import kernel as fla_prefill
from specdec.ops.table import load_ops

FLA_DIFFERS = [86, 89, 100, 120]  # where fla offers other settings than on Hopper
QWEN = DeltaShape(16, 32, 128, 128)
# The type, the tokens of a row, the heads, the kv heads and their size. No tile of smaller heads comes near a limit.
ATTENTION = {
    "Llama 3 8B, prefill": (torch.bfloat16, 1000, 32, 8, 128),
    "Qwen2.5 7B, a tree": (torch.bfloat16, 32, 28, 4, 128, True),
    "Phi-3 mini, prefill": (torch.float16, 1000, 32, 32, 96),
    "Qwen3.5 4B, plain": (torch.bfloat16, 1, 16, 4, 256),
    "Qwen3.5 4B, a block": (torch.bfloat16, 16, 16, 4, 256),
    "Qwen3.5 4B, prefill": (torch.bfloat16, 1000, 16, 4, 256),
    "Qwen3.5 4B, float32": (torch.float32, 16, 16, 4, 256),
}


def call_fla(card, dtype=torch.bfloat16):
    """fla looks at the GPU when it is imported, and offers the settings that suit it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "fla"]:
        del sys.modules[name]
    fla_prefill.chunked_rule.cache_clear()
    os.environ.pop("TRITON_DEFAULT_FP_FUSION", None)  # a value that the user has set would stand
    gpu = {"get_device_capability": lambda *_: divmod(card.capability, 10), "get_device_name": lambda *_: ""}
    with patch.multiple(torch.cuda, **gpu, device_count=lambda: 1):
        states = torch.empty(1, QWEN.value_heads, QWEN.key_dim, QWEN.value_dim)
        load_ops("triton").delta_prefill(delta_inputs(QWEN, 70, dtype), states, rows_batch([0], [0], [70]))


def main(capability):
    for case, sizes in ATTENTION.items():
        compile_for(capability, partial(report, case=case), lambda name: name == "attention_kernel")
        call_attention(*sizes)
    if capability == 86:  # to show that the check can fail
        compile_for(capability, partial(report, case="Hopper's settings"), lambda name: name == "attention_kernel")
        pretend(CARDS[capability]._replace(shared_bytes=CARDS[90].shared_bytes))
        call_attention(*ATTENTION["Qwen3.5 4B, plain"])
    if capability in FLA_DIFFERS:
        compile_for(capability, partial(report, case="fla"), lambda name: "l2norm" not in name and "cumsum" not in name)
        call_fla(CARDS[capability])


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        main(int(capability))
