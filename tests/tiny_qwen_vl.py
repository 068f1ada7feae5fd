"""Tiny Qwen2.5-VL and Qwen3-VL checkpoints. They share Qwen3.5's processor, so `tiny_hybrid` gives the answers."""

from pathlib import Path

import torch
from tiny import randomized
from tiny_hybrid import hybrid_processor
from transformers import AutoConfig, AutoModelForImageTextToText

TOKEN_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262}
TEXT = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
TEXT |= {"num_hidden_layers": 4, "max_position_embeddings": 8192, "vocab_size": 272}
TEXT |= {"bos_token_id": 256, "eos_token_id": 258}
VISION = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
OWN = {
    # Windows of 2 x 2 tokens, which odd sizes cut short
    "qwen2_5_vl": ({}, [2, 3, 3], {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ({"head_dim": 32}, [9, 4, 3], {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}),
}


def save_qwen_vl(folder, family, tied=False, **text_overrides):
    text, sections, vision = OWN[family]
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": sections}
    config = AutoConfig.for_model(
        family,
        text_config=TEXT | text | {"rope_parameters": rope} | text_overrides,
        vision_config=VISION | vision | {"out_hidden_size": TEXT["hidden_size"]},
        tie_word_embeddings=tied,
        **TOKEN_IDS,
    )
    randomized(lambda: AutoModelForImageTextToText.from_config(config), seed=0).save_pretrained(folder)
    processor = hybrid_processor()
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    return Path(folder)


def load_qwen_vl(folder):
    """DeepStack is added in place, which changes no logit, so that the recorded `hidden_states` hold it too."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if add := getattr(model.model.language_model, "_deepstack_process", None):
        model.model.language_model._deepstack_process = lambda states, *rest: states.copy_(add(states, *rest))
    return model
