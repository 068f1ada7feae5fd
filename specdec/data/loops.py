"""A target that loops is easy to draft for, so its loops would flatter acceptance and spoil training."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RUN_LENGTH = 32
OCCURRENCES = 4
TOKEN_CAP = 4096  # no page has this much on it
NEARBY_TOKENS = 512
TOKENS_BETWEEN_LOOP_CHECKS = 256  # of a response that is still being decoded

# A run's hash is its dot product with these, modulo 2**64.
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=RUN_LENGTH, dtype=np.uint64) * 2 + 1


def is_loop(token_ids: Sequence[int], page: bool = True) -> bool:
    """Whether one run of 32 tokens occurs four times, overlaps included, or a page's response reaches the cap.

    Long reasoning comes back to a formula many times, so in text the four must be nearby or evenly spaced.
    """
    if page and len(token_ids) >= TOKEN_CAP:
        return True
    if len(token_ids) < RUN_LENGTH + OCCURRENCES - 1:
        return False
    hashes = np.correlate(np.array(token_ids, dtype=np.uint64), _MULTIPLIERS)
    ordered = np.sort(hashes)
    if not (ordered[OCCURRENCES - 1 :] == ordered[: 1 - OCCURRENCES]).any():  # as in most responses
        return False
    places = sliding_window_view(np.argsort(hashes, kind="stable"), OCCURRENCES)  # equal runs are neighbours, in order
    gaps = np.diff(places[hashes[places[:, 0]] == hashes[places[:, -1]]])  # [repeated runs, 3]
    return page or bool(((gaps.sum(axis=1) <= NEARBY_TOKENS) | (gaps == gaps[:, :1]).all(axis=1)).any())
