from itertools import pairwise

import torch
from torch import Tensor

from specdec.ops.batch import Batch
from specdec.ops.delta import DeltaInputs, chain_mask, solve_window

CHUNK = 64


def delta_prefill(inputs: DeltaInputs, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The delta rule over ragged or empty rows, from `states` [R, value heads, K, V] in float32 or wider.

    Returns the output [N, value heads, V] in the type of qkv, and the states after each row's last token.
    """
    terms, outputs, finals = [x.transpose(0, 1) for x in inputs.terms()], [], []
    for state, (begin, end) in zip(states, pairwise(batch.offsets.tolist()), strict=True):
        for first in range(begin, end, CHUNK):
            q, k, v, g, beta = (x[:, first : min(first + CHUNK, end)] for x in terms)
            out, u, totals = solve_window(state, chain_mask(q.shape[1], q.device), q, k, v, g, beta)
            total = totals[:, -1:]
            state = torch.baddbmm(total.exp() * state, k.mT, (total - totals).exp() * u)
            outputs.append(out.transpose(0, 1))
        finals.append(state)
    return torch.cat(outputs).to(inputs.qkv.dtype), torch.stack(finals)
