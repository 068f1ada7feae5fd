import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from tiny import save_drafter, save_target
from tiny_eagle3 import save_eagle3
from tiny_hybrid import FULL, LINEAR, save_hybrid

from specdec import SpecdecError
from specdec.bench.drafts import DraftsSettings, Workload, compare_drafts
from specdec.engine.settings import EngineSettings


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    target = save_hybrid(folder / "target", images=True, layer_types=[LINEAR, FULL])
    drafter = save_drafter(folder / "drafter", target, "dflash2", num_hidden_layers=1)
    Image.new("RGB", (40, 30), "red").save(folder / "page.png")
    rows = [{"prompt": "One"}, {"messages": [{"role": "user", "content": [{"type": "image", "image": "page.png"}]}]}]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return DraftsSettings(str(target), str(drafter), str(folder / "prompts.jsonl"), 2, [2], [8, 64], 8, 6, 0.0, True)


def test_every_draft_gets_a_row_that_the_target_allows(settings, device, monkeypatch):
    tower, embedded = type(Workload(settings, device).target.vision), []
    monkeypatch.setattr(tower, "embed", lambda *given, embed=tower.embed: embedded.append(1) or embed(*given))
    rows = {row["draft"]: row for row in compare_drafts(settings, device)}
    assert len(embedded) == 1, "all engines share one reading of the image"
    assert list(rows) == ["plain", "chain", "tree 8", "auto", "auto, random weights"]
    assert [rows[name]["usual_drafts"] for name in ("plain", "chain", "tree 8")] == ["0 (100%)", "3 (100%)", "7 (100%)"]
    assert (rows["plain"]["acceptance"], rows["plain"]["steps"], rows["plain"]["over_plain"]) == (1, 8, 1)
    assert max(rows[name]["of_best"] for name in ("plain", "chain", "tree 8")) == 1


def test_engines_decode_the_same_responses(settings, device):
    workload = Workload(settings, device)
    chain, tree = workload.time(1, workload.trained, 3), workload.time(1, workload.trained, 3, draft="tree")
    assert [len(output.token_ids) for output in chain.outputs] == [len(o.token_ids) for o in tree.outputs] == [6] * 3


def test_chains_run_on_the_same_kernels_as_trees(settings, monkeypatch):
    modes = []
    monkeypatch.setattr(EngineSettings, "why_not_exact_by_default", lambda *_: None)
    monkeypatch.setattr("specdec.engine.runner.exact_target", lambda target: modes.append("exact") or target)
    workload = Workload(settings, torch.device("cpu"))
    assert workload.time(1, workload.trained, 1).outputs and not modes


def test_it_takes_a_drafter_of_any_method(settings, device, tmp_path):
    target = save_target(tmp_path / "target", tokenizer=True)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "One"}')
    paths = {"target": target, "drafter": save_eagle3(tmp_path / "eagle", target), "data": tmp_path / "prompts.jsonl"}
    rows = compare_drafts(replace(settings, tree_sizes=[8], **{key: str(path) for key, path in paths.items()}), device)
    assert [row["usual_drafts"] for row in rows[:3]] == ["0 (100%)", "3 (100%)", "7 (100%)"] and len(rows) == 5


def test_it_needs_a_drafter(settings, device):
    with pytest.raises(SpecdecError, match=r"set drafts\.drafter"):
        compare_drafts(replace(settings, drafter=None), device)
