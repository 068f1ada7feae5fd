"""A tiny image target and tiny PDFs, both built offline."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

TILE, TOKENS_PER_TILE = 32, 4
SPECIAL = ["<pad>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def image_processor(tile=TILE, tokens=TOKENS_PER_TILE):
    """transformers' own, as saved with the target: a page is 2 x 2 tiles and an overview."""
    vocabulary = {token: index for index, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    bytewise = Tokenizer(models.BPE(vocabulary, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, pad_token=SPECIAL[0], eos_token=SPECIAL[1])
    images = Idefics3ImageProcessorPil(size={"longest_edge": 2 * tile}, max_image_size={"longest_edge": tile})
    return Idefics3Processor(images, tokenizer, image_seq_len=tokens, chat_template=TEMPLATE)


def save_image_target(folder, family="idefics3", scale_factor=2, **vision) -> Path:
    """Random weights, large enough that the output depends on the image."""
    vision = {"num_hidden_layers": 1, "image_size": TILE, "patch_size": 8} | vision
    side = vision["image_size"]
    processor = image_processor(side, (side // vision["patch_size"] // scale_factor) ** 2)
    shared = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    text = {"model_type": "llama", "vocab_size": len(processor.tokenizer), "max_position_embeddings": 8192}
    config = AutoConfig.for_model(
        family,
        text_config=shared | tokens | text | {"num_hidden_layers": 4, "num_key_value_heads": 1},
        vision_config=shared | vision,
        scale_factor=scale_factor,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def write_pdf(path, pages, size=(612, 792), page_entries="", catalog_entries="", trailer_entries="") -> Path:
    """`pages` holds each page's text, or as bytes its drawing operators. The entries are PDF source."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog_entries}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for page in pages:
        stream = page.decode() if isinstance(page, bytes) else _text_operators(page, size[1])
        box, contents = f"/MediaBox[0 0 {size[0]} {size[1]}]", f"/Contents {len(objects) + 2} 0 R"
        objects.append(f"<</Type/Page/Parent 2 0 R{box}{font}{contents}{page_entries}>>")
        objects.append(f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer_entries}>>\nstartxref\n{len(body)}\n%%EOF\n"
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((body + table + trailer).encode("latin-1"))
    return path


def _text_operators(text, height):
    lines = text.translate({ord(mark): f"\\{mark}" for mark in "\\()"}).split("\n")
    return f"BT /F 24 Tf 30 TL 36 {height - 20} Td " + " ".join(f"({line})'" for line in lines) + " ET"
