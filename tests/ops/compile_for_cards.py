"""Compiles, for each card, the kernels whose size or settings depend on the card."""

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
# These take as much memory as another case or far less than any card has, so one small card serves for all.
ONCE = ["Phi-3 mini, prefill", "Qwen3.5 4B, float32"]
CASES = [(capability, case) for capability in CARDS for case in ATTENTION if case not in ONCE or capability == 86]


def call_fla(card):
    """fla looks at the GPU when it is imported, and offers the settings that suit it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "fla"]:
        del sys.modules[name]
    fla_prefill.chunked_rule.cache_clear()
    os.environ.pop("TRITON_DEFAULT_FP_FUSION", None)  # a value that the user has set would stand
    gpu = {"get_device_capability": lambda *_: divmod(card.capability, 10), "get_device_name": lambda *_: ""}
    with patch.multiple(torch.cuda, **gpu, device_count=lambda: 1):
        states = torch.empty(1, QWEN.value_heads, QWEN.key_dim, QWEN.value_dim)
        load_ops("triton").delta_prefill(delta_inputs(QWEN, 70, torch.bfloat16), states, rows_batch([0], [0], [70]))


def main():
    for capability, case in CASES:
        compile_for(capability, partial(report, case=case), "attention_kernel")
        call_attention(*ATTENTION[case])

    compile_for(86, partial(report, case="Hopper's settings"), "attention_kernel")  # to show that the check can fail
    pretend(CARDS[86]._replace(shared_bytes=CARDS[90].shared_bytes))
    call_attention(*ATTENTION["Qwen3.5 4B, plain"])

    logits, ints = torch.empty(16, 248320, dtype=torch.bfloat16), torch.empty(16, dtype=torch.int64)
    for capability in CARDS:
        compile_for(capability, partial(report, case="pick"), "chunk_winners_kernel")
        load_ops("triton").pick(logits, ints.float(), ints, ints, ints.float())

    for capability in FLA_DIFFERS:
        compile_for(capability, partial(report, case="fla"), "chunk_(gated|fwd)")  # those that multiply tiles
        call_fla(CARDS[capability])


if __name__ == "__main__":
    main()
