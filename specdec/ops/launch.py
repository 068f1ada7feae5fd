"""How every Triton kernel is launched.

From Hopper on, a kernel can be put on the GPU while the one before it still runs: programmatic dependent launch. That
hides the gap between two launches, and lets a GEMM fetch its weights ahead. A kernel that is launched `early` must call
`wait_for_inputs` before it reads or writes anything else, and at least one of its programs must get there.

Only weights, a `Batch` and its page table may be read sooner. So a kernel that writes any of those lets no other start
before it ends.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from specdec.ops.card import card_of

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launcher(kernel: triton.JITFunction, *grid: int, early: bool = True, fuses: bool = True) -> Callable[..., None]:
    """Triton's `kernel[grid]`, with the options that suit the card of the tensors that it is called with.

    Without `fuses`, only `tl.fma` fuses, so that the same lines round alike wherever they are compiled.
    """

    def launch(*arguments: object, **options: object) -> None:
        card = card_of(next(x.device for x in arguments if isinstance(x, Tensor)))
        # Fusing a product with a sum changes the rounding, and Triton's default for that depends on its version.
        kernel[grid](*arguments, **options, launch_pdl=early and card.launches_early, enable_fp_fusion=fuses)

    return launch


@triton.jit
def launch_next() -> None:
    EARLY: tl.constexpr = False if INTERPRETED else cuda_capability_geq(9)
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(LAUNCHES_NEXT: tl.constexpr = True) -> None:
    EARLY: tl.constexpr = False if INTERPRETED else cuda_capability_geq(9)
    if LAUNCHES_NEXT:
        launch_next()
    if EARLY:
        gdc_wait()


def dense_rows(x: Tensor) -> Tensor:
    """`x` with adjacent elements along its last axis, the only stride that kernels take for granted."""
    return x if x.stride(-1) == 1 else x.contiguous()
