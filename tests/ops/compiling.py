"""Compiles what the ops would launch on a card, without a GPU.

A process that has defined kernels for the interpreter cannot compile them. So the tests run programs, which print a
line of JSON for each kernel.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from ops.cards import CARDS, pretend
from triton.backends.compiler import GPUTarget

from specdec.ops.batch import Batch
from specdec.ops.table import load_ops

RUN = triton.JITFunction.run
TENSOR_MEMORY_COLUMNS = 512  # of sm_100


def kernels_of(program, *arguments):
    """Runs a module of the tests. It gets the default of Triton 3.10, so a launch must ask for fusion to have it."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_DEFAULT_FP_FUSION": "0", "TRITON_DISABLE_LINE_INFO": "1"}  # the latter saves time
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", program, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def fits(kernel, spilled_bytes=64):
    """Some kernels give up a few registers, so that more programs share an SM."""
    memory = kernel["shared"] <= CARDS[kernel["card"]].shared_bytes and kernel["columns"] <= TENSOR_MEMORY_COLUMNS
    return memory and kernel["spilled"] <= spilled_bytes


def compile_for(capability, on_compiled, names=""):
    """From here on, a launch runs nothing. It compiles its kernel for that card, if its name matches `names`."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # each device has its own compiled kernels
        get_current_stream=int,
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": CARDS[capability].shared_bytes}),
    )

    def compile_only(function, *args, warmup, **kwargs):
        if re.match(names, function.__name__):
            on_compiled(RUN(function, *args, warmup=True, **kwargs))

    pretend(CARDS[capability])
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only


def report(compiled, **more):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    facts = compiled.metadata
    line = {"card": facts.target.arch, "kernel": compiled.name, "shared": facts.shared, "columns": facts.tmem_size}
    line |= {"registers": registers, "spilled": spilled, "fused": facts.enable_fp_fusion, "early": facts.launch_pdl}
    print(json.dumps(line | {"waits": "griddepcontrol.wait" in compiled.asm["ptx"]} | more), flush=True)


def call_attention(
    dtype,
    width,
    heads,
    kv_heads,
    dim,
    tree=False,
    gated=False,
    into=None,
    pages=100,
    rows=1,
    cache_dtype=None,
    **scoring,
):
    ints = torch.empty(rows * width + 1, dtype=torch.int64)
    cache = torch.empty(64, kv_heads, dim, dtype=cache_dtype or dtype)
    batch = Batch(ints[:rows], ints[:rows], ints[: rows + 1], width, ints, ints, ints, ints.new_empty(rows, pages), 64)
    batch.ancestors = ints[:-1].view(rows, width) if tree else None
    q = torch.empty(rows * width, heads, dim, dtype=dtype)
    load_ops("triton").attention(q, cache, cache, batch, True, None, q if gated else None, into, **scoring)
