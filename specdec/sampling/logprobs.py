"""The target's log-probabilities, which travel to the host as further columns of a pass's result."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.ops.precision import widen

MOST_ALTERNATIVES = 20
PLACE_COLUMNS = 1 + 2 * MOST_ALTERNATIVES  # the pick's value, the likeliest tokens' values, then their ids


class Logprobs(NamedTuple):
    """Of one token, under the target's own distribution: before penalties, temperature and truncation."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its place, best first


def append_logprobs(result: Tensor, logits: Tensor, picked: Tensor) -> Tensor:
    """The `accept` op's result [R, T + 2] with T * PLACE_COLUMNS more, from logits [R * T, V] and picked [R, T].

    Values go as the bits of float64, so that one int64 tensor and one copy still carry a step's whole result.
    """
    logprobs, vocabulary = widen(logits).log_softmax(dim=-1), logits.shape[1]
    chosen = logprobs.gather(1, picked.reshape(-1, 1).clamp(0, vocabulary - 1))  # a padding row's pick means nothing
    values, ids = logprobs.topk(min(MOST_ALTERNATIVES, vocabulary), dim=-1)
    missing = 0, MOST_ALTERNATIVES - ids.shape[1]
    bits = torch.cat([chosen, pad(values, missing)], dim=1).double().view(torch.int64)
    return torch.cat([result, torch.cat([bits, pad(ids, missing)], dim=1).view(len(result), -1)], dim=1)


def read_logprobs(row: list[int], tokens: int, alternatives: int) -> list[Logprobs]:
    """Those of the first `tokens` picks in one row of what `append_logprobs` gave."""
    start = 2 + (len(row) - 2) // (1 + PLACE_COLUMNS)
    places = np.array(row[start : start + tokens * PLACE_COLUMNS], np.int64).reshape(tokens, PLACE_COLUMNS)
    values = places.view(np.float64)[:, : 1 + alternatives].tolist()
    ids = places[:, -MOST_ALTERNATIVES:][:, :alternatives].tolist()
    return [Logprobs(logprob, list(zip(top_ids, top))) for (logprob, *top), top_ids in zip(values, ids)]
