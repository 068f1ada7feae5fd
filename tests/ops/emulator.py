"""The CUDA kernel's own source, compiled for the CPU against emulated_ptx.h."""

import ctypes
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from specdec.ops.nvrtc import as_words
from specdec.ops.replay_verify import cuda

ENTRY = """
extern "C" int run(const uint64_t* words, int x, int y, int z, int order) {
    return run_grid(replay_verify, words, x, y, z, order);
}
"""
FLAGS = """-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE
-fsanitize=alignment,bounds -fno-sanitize-recover"""


@cache
def compiled(variant):
    source = variant.source([Path(__file__).with_name("emulated_ptx.h")]) + ENTRY
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["g++", *FLAGS.split(), "-xc++", "-", "-o", f"{folder}/k.so"], input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/k.so")


def replay_verify(inputs, ring, batch, convolution=None):
    """Blocks, warps and lanes run in rising order for an even width and in falling order for an odd one."""
    variant, arguments, out = cuda.prepare(inputs, ring, batch, convolution)
    variant = replace(variant, few_blocks=False)  # so that the slabs outnumber their stages
    out.fill_(float("nan"))
    assert compiled(variant).run(as_words(arguments), *variant.grid(len(batch.slots)), -(batch.width % 2)) == 0
    return out
