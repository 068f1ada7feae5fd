"""Prefill through fla-core's chunked Triton kernels."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module

from torch import Tensor
from triton.runtime import Autotuner

from specdec.errors import SpecdecError, first_line
from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs

# Autotuning would compile some eighty kernels at start-up. Each gets the nearest of fla's own candidates instead,
# since fla leaves out those that it knows to be wrong on the GPU at hand.
SETTINGS = {
    "modules.norm.l2norm.l2norm_fwd_kernel": {"BT": 32, "num_warps": 4},
    "ops.utils.cumsum.chunk_local_cumsum_scalar_kernel": {"num_warps": 2},
    "ops.gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": {"BK": 64},
    "ops.gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve": {"num_warps": 4},
    "ops.common.chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 32, "num_warps": 4},
    "ops.common.chunk_o.chunk_fwd_kernel_o": {"BK": 64, "BV": 64},
}


@cache
def chunked_rule() -> Callable[..., tuple[Tensor, Tensor]]:
    """fla is imported late, for that takes seconds which dense targets need not wait."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as `launcher` asks for our own kernels
    try:
        for path, wanted in SETTINGS.items():
            module, _, name = path.rpartition(".")
            tuner = getattr(import_module(f"fla.{module}"), name)
            while not isinstance(tuner, Autotuner):
                tuner = tuner.fn
            tuner.configs = [max(tuner.configs, key=lambda config: len(wanted.items() & config.all_kwargs().items()))]
        return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except (ImportError, AttributeError) as error:
        fix = "pip install 'fla-core>=0.6.2,<0.7'"
        raise SpecdecError(f"Hybrid targets need fla-core on a GPU ({first_line(error)}): {fix}.") from error


def delta_prefill(inputs: DeltaInputs, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    out, states = chunked_rule()(
        *(x[None] for x in (*inputs.heads(), *inputs.gates())),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=batch.offsets.clone(),  # Triton would compile again for a view that is aligned differently
        use_graph=True,  # counts the chunks on the device
    )
    return out[0], states
