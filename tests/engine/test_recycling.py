"""The target's picks beyond a refused draft raise acceptance, and change no output."""

import logging

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tiny import BranchingDrafter, ScriptedDrafter, save_drafter, save_target, tokens
from tiny_hybrid import save_hybrid

from specdec import Engine, Proposal, SamplingParams, SpecdecError
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.engine.settings import EngineSettings
from specdec.targets.target import load_target

PROMPTS = [[1, 2, 3], [9] * 20, [7, 40], [100, 5, 6, 8]]
PARAMS = [SamplingParams(60, ignore_eos=True, temperature=n % 2, seed=n) for n in range(4)]


class Stubborn(ScriptedDrafter):
    """At every third place it likes a wrong token a little more than the right one, however often it is asked."""

    def __init__(self, answers):
        super().__init__(answers, [8], block_size=8)

    def propose(self, request):
        right = super().propose(request).tokens
        errs = (request.batch.starts[:, None] + 1 + self.ahead) % 3 == 0
        candidates = torch.stack([right, (right + 1) % self.vocab_size], dim=2)
        scores = torch.stack([torch.zeros_like(errs).float(), torch.where(errs, 1.0, -9.0)], dim=2)
        return Proposal(torch.where(errs, candidates[..., 1], right), candidates, scores)


def test_a_miss_that_the_last_window_showed_is_not_made_again(tmp_path):
    """This target counts on from the last token, so a refused draft spoils only the pick after it."""
    weights = load_file(path := save_target(tmp_path) / "model.safetensors")
    weights |= {name: x * 0 for name, x in weights.items() if name.endswith(("o_proj.weight", "down_proj.weight"))}
    weights["model.norm.weight"].fill_(1)
    weights["lm_head.weight"] = F.normalize(weights["model.embed_tokens.weight"]).roll(1, dims=0)
    save_file(weights, path)
    target = load_target(tmp_path, "cpu")
    params = SamplingParams(19, ignore_eos=True)
    answers = Engine(target).generate([[1, 2, 3]], params)
    assert answers[0].token_ids == list(range(4, 23))
    lengths = {}
    for recycle in (False, True):
        engine = Engine(target, Stubborn(answers), EngineSettings(recycle=recycle))
        (output,) = engine.generate([[1, 2, 3]], params)
        assert output.token_ids == answers[0].token_ids
        lengths[recycle] = output.step_lengths
    assert lengths == {False: [3] * 6, True: [3, 6, 3, 6]}


@pytest.mark.parametrize("settings", [{}, {"draft": "tree", "tree_nodes": 12}, {"draft": "auto"}, {"lookup": True}])
@pytest.mark.parametrize("kind", ["scripted", "dflash2"])
def test_outputs_are_those_of_plain_decoding(build, drafter_folder, kind, settings):
    answers = build().generate(PROMPTS, PARAMS)
    drafter = BranchingDrafter(answers) if kind == "scripted" else DFlashCheckpoint.read(drafter_folder).new_drafter()
    engine = build(drafter, max_batch=3, recycle=True, **settings)
    assert tokens(engine.generate(PROMPTS, PARAMS)) == tokens(answers)


@pytest.mark.parametrize("draft", ["chain", "tree"])
def test_a_hybrid_with_dflash_keeps_its_outputs(tmp_path, draft):
    drafter = save_drafter(tmp_path / "drafter", hybrid := save_hybrid(tmp_path / "target"))
    answers = Engine.from_pretrained(hybrid, device="cpu").generate(PROMPTS, PARAMS)
    engine = Engine.from_pretrained(hybrid, drafter, device="cpu", draft=draft, recycle=True)
    assert tokens(engine.generate(PROMPTS, PARAMS)) == tokens(answers)


def test_a_request_gets_nothing_from_the_one_that_had_its_slot(build):
    params = SamplingParams(8, ignore_eos=True)
    answers = build().generate(PROMPTS[:1], params)
    engine = build(Stubborn(answers), max_batch=1, recycle=True)
    first, second = engine.generate(PROMPTS[:1] * 2, params)
    assert first.step_lengths == second.step_lengths


def test_a_drafter_without_scores_is_named_once_and_goes_on(build, caplog):
    answers = build().generate(PROMPTS, PARAMS)
    with caplog.at_level(logging.WARNING):
        outputs = build(ScriptedDrafter(answers, [2]), recycle=True).generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(answers)
    assert caplog.text.count("ScriptedDrafter scores no candidates") == 1


def test_it_needs_a_drafter(folder):
    with pytest.raises(SpecdecError, match="recycle needs a drafter"):
        Engine.from_pretrained(folder, device="cpu", recycle=True)
