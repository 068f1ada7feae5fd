"""Tiny Qwen3.5 checkpoints as transformers writes them, and its answers for them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from tiny import SIZES, byte_tokenizer, randomized
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

LINEAR, FULL = "linear_attention", "full_attention"
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]  # ids 259 to 262
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
ROPE = {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 3, 1]}
TEXT = SIZES | {
    "head_dim": 32,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "max_position_embeddings": 8192,
    "vocab_size": 272,
    "eos_token_id": 256,  # as in the published configs, not the token that ends a turn
    "rope_parameters": ROPE,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}


class StillProcessor(Qwen3VLProcessor):
    """transformers' own, less the video part that needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def hybrid_processor():
    """An image takes 4 to 30 tokens of 8 x 8 pixels."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    images = Qwen2VLImageProcessorPil(size={"shortest_edge": 4 * 64, "longest_edge": 30 * 64}, patch_size=4)
    return StillProcessor(images, tokenizer, TEMPLATE)


def save_hybrid(folder, images=False, tokenizer=True, dtype=torch.float32, family="qwen3_5", **overrides):
    """K != V, and a state that lasts for a hundred tokens or so: with the usual decay, a wrong one would not show."""
    text = {key: value for key, value in (TEXT | overrides).items() if value is not None}
    text |= {"num_hidden_layers": len(text["layer_types"]), "rope_parameters": dict(text["rope_parameters"])}
    if images:
        vision = VISION | {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
        ids = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262}
        tied = text.get("tie_word_embeddings", False)
        config = AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)
    else:
        config = AutoConfig.for_model(f"{family}_text", **text)
    model = randomized(lambda: model_class(config).from_config(config), seed=0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(0.003, 0.03, len(weight)).log()
        elif name.endswith("norm.weight") and "linear_attn" not in name and "visual" not in name:
            weight.data -= 1
    model.to(dtype).save_pretrained(folder)
    if tokenizer:
        processor = hybrid_processor()
        processor.tokenizer.save_pretrained(folder)
        if images:
            processor.image_processor.save_pretrained(folder)
    return Path(folder)


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load_reference(folder):
    return model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


def noise(width, height):
    return Image.fromarray(np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(*parts):
    typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": typed}]


def reference_inputs(prompt):
    """Of token ids, or of `chat`'s messages."""
    if isinstance(prompt[0], int):
        return {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.int64)}
    processor, images = hybrid_processor(), [part["image"] for part in prompt[0]["content"] if "image" in part]
    text = processor.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=images or None, return_tensors="pt")


def reference_answer(model, prompt, count):
    """Greedy `generate`, past any EOS. `features` are every layer's outputs, side by side, for each token read."""
    inputs = reference_inputs(prompt)
    wanted = {"return_dict_in_generate": True, "output_hidden_states": True, "output_logits": True}
    result = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0, **wanted)
    return SimpleNamespace(
        prompt_token_ids=inputs["input_ids"][0].tolist(),
        token_ids=result.sequences[0, -count:].tolist(),
        features=torch.cat([torch.cat(layers[1:], dim=-1)[0] for layers in result.hidden_states]),
        logits=torch.cat(result.logits),
    )
