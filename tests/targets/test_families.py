"""What a family declares is all that the rest of specdec knows of it."""

import pickle

import pytest
import torch
from tiny import save_target
from tiny_vision import save_image_target
from transformers import AutoModelForCausalLM

from specdec import Engine, SamplingParams, SpecdecError
from specdec.targets.config import read_target_config
from specdec.targets.families import FAMILIES
from specdec.targets.family import Family
from specdec.targets.frontend import Frontend


class Mistral(Family):
    max_window = 8

    def layer_types(self, text):
        return ["sliding_attention"] * text.num_hidden_layers


def test_a_new_family_is_one_class_and_one_entry(tmp_path, monkeypatch):
    save_target(tmp_path, "mistral", sliding_window=6)
    assert read_target_config(tmp_path).why_generic
    monkeypatch.setitem(FAMILIES, "mistral", Mistral())
    engine, prompt = Engine.from_pretrained(tmp_path, device="cpu", dtype="float64"), list(range(3, 23))
    assert engine.target.config.why_generic is None
    [output] = engine.generate([prompt], SamplingParams(max_tokens=10, ignore_eos=True))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    logits = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert output.token_ids == logits.argmax(dim=1).tolist()
    with pytest.raises(SpecdecError, match="up to 7 guesses"):
        Engine.from_pretrained(tmp_path, device="cpu", hint_tokens=8)


def test_a_frontend_takes_its_families_to_another_process(tmp_path):
    frontend = Frontend(read_target_config(save_image_target(tmp_path)))
    assert type(pickle.loads(pickle.dumps(frontend)).config.image_family) is type(FAMILIES["idefics3"])
