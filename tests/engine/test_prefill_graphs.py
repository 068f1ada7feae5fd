"""Padded prefill passes against plain ones. On a CPU, a graph is stood in for by calling what it would capture."""

from random import Random
from types import SimpleNamespace

import pytest
from tiny import save_drafter, save_target

from specdec import Engine, SamplingParams
from specdec.engine.prefill_graphs import PrefillGraphs

SIZES = {"max_batch": 12, "max_len": 300, "page_size": 32, "prefill_tokens": 200}
PARAMS = SamplingParams(max_tokens=6, temperature=1.0, seed=1)


def stand_in_for_graphs(engine):
    def capture(run):
        run()
        return SimpleNamespace(replay=run), None

    launcher = SimpleNamespace(runner=engine._runner, max_batch=engine.max_batch, capture=capture)
    engine._prefill_graphs = PrefillGraphs(launcher, SIZES["prefill_tokens"])


def test_padding_changes_no_token_and_no_draft(tmp_path, device):
    target = save_target(tmp_path / "target", "qwen3")
    drafter = save_drafter(tmp_path / "drafter", target, "dflash2", selector_top_k=16)
    plain = Engine.from_pretrained(target, drafter, device, "float32", graphs=False, **SIZES)
    padded = Engine.from_pretrained(target, drafter, device, "float32", **SIZES)
    if device.type == "cpu":
        stand_in_for_graphs(padded)

    random = Random(0)
    start = random.choices(range(64), k=70)
    for lengths in ([64], [1], [65], [280], [5, 9, 1], [120, 8], [3] * 12, [40, 150, 33]):
        prompts = [random.choices(range(64), k=length) for length in lengths]
        for group in (prompts, [(start + prompt)[:290] for prompt in prompts]):  # the second has cached pages
            expected, found = (engine.generate(group, PARAMS) for engine in (plain, padded))
            assert [(o.token_ids, o.refused_ids) for o in found] == [(o.token_ids, o.refused_ids) for o in expected]
    assert set(padded._prefill_graphs.graphs) == {(rows, size) for rows in (1, 8) for size in (64, 128, 256)}


@pytest.mark.gpu
def test_warming_up_leaves_running_requests_alone(tmp_path):
    engine = Engine.from_pretrained(save_target(tmp_path, "qwen3"), None, "cuda", "float32", **SIZES)
    (expected,) = engine.generate([[1, 2, 3]], PARAMS)
    output = engine.add([1, 2, 3], PARAMS)
    engine.step()
    engine.warm_up(PARAMS)
    while engine.busy:
        engine.step()
    assert output.token_ids == expected.token_ids and len(engine._prefill_graphs.graphs) == 6
