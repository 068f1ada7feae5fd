"""The interpreter checks neither types nor resources, so the kernels also go through the real compiler."""

import re
from pathlib import Path

from ops.compiling import fits, kernels_of

import specdec.ops


def test_every_kernel_compiles_for_hopper_and_fits():
    kernels = kernels_of("ops.compile_every_op", 90, "bfloat16")
    sources = "".join(path.read_text() for path in Path(specdec.ops.__file__).parent.glob("*/kernel.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", sources))
    for kernel in kernels:
        assert fits(kernel) and kernel["fused"] and kernel["early"] == kernel["waits"], kernel


def test_an_fp8_cache_is_moved_in_whole_words_and_widened_at_full_rate():
    kernels = kernels_of("ops.compile_fp8_cache", 90)
    assert [kernel["wide"] for kernel in kernels] == [False] * 2 + [True] * 4  # only attention fetches ahead
    assert all(fits(kernel) and not kernel["narrow"] and not kernel["slow"] for kernel in kernels), kernels
    assert not any(kernel["spilled"] for kernel in kernels[:3]), kernels  # the rest have launches of their own
