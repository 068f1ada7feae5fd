import triton
import triton.language as tl
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.delta import FLUSH_AFTER
from specdec.ops.launch import launcher, wait_for_inputs


@triton.jit(do_not_specialize_on_alignment=["slots", "starts"])
def replay_commit_kernel(folded: tl.tensor, slots: tl.tensor, starts: tl.tensor, FLUSH_AFTER: tl.constexpr) -> None:
    wait_for_inputs()
    cursor, start = folded + tl.load(slots + tl.program_id(0)), tl.load(starts + tl.program_id(0))
    tl.store(cursor, start, start - tl.load(cursor) > FLUSH_AFTER)


def replay_commit(folded: Tensor, batch: Batch) -> None:
    launcher(replay_commit_kernel, len(batch.slots))(folded, batch.slots, batch.starts, FLUSH_AFTER, num_warps=1)
