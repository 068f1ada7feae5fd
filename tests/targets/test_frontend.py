import json

import pytest
import torch
from tiny import save_target
from transformers import AutoTokenizer

from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend


@pytest.fixture
def folder(tmp_path):
    return save_target(tmp_path, tokenizer=True)


def test_each_kind_of_prompt_is_encoded_as_transformers_does(folder):
    frontend, tokenizer = Frontend(read_target_config(folder)), AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café?"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert frontend.encode(chat).token_ids == expected
    assert frontend.encode("Café?").token_ids == tokenizer.encode("Café?")
    assert frontend.encode(torch.tensor([3, 4])).token_ids == frontend.encode((3, 4)).token_ids == [3, 4]


def test_the_generation_config_and_the_tokenizer_both_name_eos(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6, -1, 999]}))
    assert Frontend(read_target_config(folder)).eos_token_ids == {5, 6, 258}
