import random

import pytest
import torch
import torch.nn.functional as F
from ops.delta_cases import delta_inputs, recurrence, relative_error, rows_batch, states_of, take

from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import RECURRENT_CACHES, ReplayCache, SnapshotCache
from specdec.errors import SpecdecError
from specdec.ops.delta import DeltaShape
from specdec.ops.table import load_ops

SHAPE = DeltaShape(key_heads=2, value_heads=4, key_dim=8, value_dim=12)
PADDING = 3


def new_cache(kind, window, dtype=torch.float64, shape=SHAPE, layers=2, device="cpu"):
    layout = CacheLayout(PADDING + 1, 1, 16, 1, torch.device(device), dtype)
    return kind(layout, layers, shape, window, load_ops("reference"))


def poison(cache):
    parts = cache.snapshots if isinstance(cache, SnapshotCache) else [x for ring in cache.rings for x in ring[:4]]
    for part in (*parts, *cache.histories):
        part.fill_(torch.nan)


@pytest.mark.parametrize("window", [1, 2, 5, 16, 32])
@pytest.mark.parametrize("kind", RECURRENT_CACHES.values())
def test_any_run_of_prefills_and_steps_equals_the_plain_recurrence(kind, window):
    torch.manual_seed(window)
    rng, cache, length = random.Random(window), new_cache(kind, window), 700
    inputs = delta_inputs(SHAPE, PADDING * length, torch.float64)
    weight = torch.randn(SHAPE.channels, SHAPE.taps, dtype=torch.float64)
    expected = []
    for tokens in torch.arange(PADDING * length).split(length):
        mixed = F.conv1d(F.pad(inputs.qkv[tokens].T, (SHAPE.taps - 1, 0)), weight[:, None], groups=SHAPE.channels)
        expected.append(list(recurrence(take(inputs, tokens)._replace(qkv=F.silu(mixed.T)))))

    def run(is_prefill, lengths, counts, kept, padding=0):
        slots = [2, 0, 1] + [PADDING] * padding
        batch = rows_batch(slots, lengths + [0] * padding, counts + counts[:padding])
        batch.is_prefill = is_prefill
        rows = [r * length + at + torch.arange(n) for r, (at, n) in enumerate(zip(lengths, counts))]
        for row, keep in zip(rows, kept):
            row[keep:] = torch.randint(length, row[keep:].shape)  # wrong drafts
        window_inputs = take(inputs, torch.cat(rows + rows[:padding]))
        for layer in range(2):
            out = cache.mix(layer, window_inputs, weight, batch)
            for truth, at, keep, begin in zip(expected, lengths, kept, batch.offsets):
                wanted = torch.stack([o for o, _ in truth[at : at + keep]])
                assert relative_error(out[begin : begin + keep], wanted) < 1e-11
        if not is_prefill:
            cache.commit(batch)
        lengths = [at + keep for at, keep in zip(lengths, kept)]
        for state, truth, at in zip(states_of(cache, 1, batch.slots[:3], torch.tensor(lengths)), expected, lengths):
            assert relative_error(state, truth[at - 1][1]) < 1e-11
        return lengths

    for prompts, steps in ([[1, 2, 70], [1, 130, 2]], 16), ([[3, 1, 2]], 20):
        poison(cache)
        lengths = [0, 0, 0]
        for counts in prompts:
            lengths = run(True, lengths, counts, counts)
        for _ in range(steps):
            width = rng.choice([1, window, window, rng.randint(1, window)])
            lengths = run(False, lengths, [width] * 3, [width, rng.randint(1, width), 1], padding=2)


@pytest.mark.parametrize("value_heads", [16, 32])
def test_replay_takes_at_most_two_states_of_memory(value_heads):
    shape, state = DeltaShape(16, value_heads, 128, 128), 24 * value_heads * 128 * 128 * 4
    replay, snapshots = (new_cache(kind, 16, torch.bfloat16, shape, 24, "meta") for kind in RECURRENT_CACHES.values())
    assert state < replay.bytes_per_slot < 2 * state
    assert snapshots.bytes_per_slot > 16 * state


@pytest.mark.parametrize("window", [0, 33])
def test_a_window_out_of_range_is_refused(window):
    with pytest.raises(SpecdecError, match="1 to 32 tokens"):
        new_cache(ReplayCache, window)
