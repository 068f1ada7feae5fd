"""Programmatic dependent launch: from Hopper on, a kernel can be put on the GPU while the one before it still runs.

That hides the gap between two launches, and lets a GEMM fetch its weights ahead. A kernel that is launched with
`launch_pdl` must call `wait_for_inputs` before it reads or writes anything else, on every path.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from specdec.ops.formats_kernel import INTERPRETED


@triton.jit
def wait_for_inputs() -> None:
    EARLY: tl.constexpr = False if INTERPRETED else cuda_capability_geq(9)
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
