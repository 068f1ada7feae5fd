"""Tiny tokenizers of each kind, and chat templates that behave as the Qwen families' do."""

import io
import json
from pathlib import Path

from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend

KINDS = ("byte-level", "sentencepiece", "metaspace")
CORPUS = ["Paris is lovely, a b c.", "the user said café au lait", "é€ €é 日本 本日 a é"] * 20
START, END = "<|im_start|>", "<|im_end|>"

_THINKING = """
{%- if tools %}<|im_start|>tools{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|im_end|>{{ '\n' }}{% endif %}
{%- for message in messages %}
  {%- set text = CONTENT %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.role == 'assistant' %}
    {%- set inline = text.split('</think>')[0].split('<think>')[-1] if '</think>' in text else '' %}
    {%- set thought = message.reasoning_content if message.reasoning_content is string else inline %}
    {%- if 'user' not in messages[loop.index:] | map(attribute='role') %}
      {{- '<think>\n' + thought.strip() + '\n</think>\n\n' }}
    {%- endif %}
    {%- set text = text.split('</think>')[-1].lstrip('\n') %}
  {%- endif %}
  {{- text }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function.name }} ARGUMENTS</tool_call>{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else OPENING) }}
{%- endif %}"""


def _thinking(content, arguments, opening):
    return _THINKING.replace("CONTENT", content).replace("ARGUMENTS", arguments).replace("OPENING", opening)


# The first drops a content that is no string, and leaves it to the target to open a think block. The second reads
# parts, takes arguments only as an object, and opens the block itself.
LIKE_QWEN3 = _thinking(
    "message.content if message.content is string else ''", "{{ call.function.arguments | tojson }}", "''"
)
LIKE_QWEN3_5 = _thinking(
    "message.content if message.content is string else (message.content or []) | map(attribute='text') | join",
    "{% for name, value in call.function.arguments | items %}{{ name }}={{ value }};{% endfor %}",
    "'<think>\\n'",
)


def save_text_files(folder, kind):
    """A config and a tokenizer. As in Phi-3, only generation_config.json says that END ends an output."""
    folder = Path(folder)
    tokenizer = sentencepiece(folder) if kind == "sentencepiece" else trained(kind)
    tokenizer.add_tokens([END, "<doctag>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens({"extra_special_tokens": [START]})
    tokenizer.chat_template = LIKE_QWEN3
    tokenizer.save_pretrained(folder)
    LlamaConfig(vocab_size=len(tokenizer) + 3, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(END)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


def sentencepiece(folder):
    """With byte fallback, as Llama 2's."""
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    model = io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=320, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return AutoTokenizer.from_pretrained(folder)


def trained(kind):
    """Some byte-level tokens hold the end of one character and the start of the next."""
    inner = Tokenizer(models.BPE())
    if kind == "byte-level":
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(33, 127)), *"\n😀ö"]
    options = {"initial_alphabet": alphabet, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    inner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=len(alphabet) + 50, **options))
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def frontend_of(folder, template=None):
    if template is not None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
    return Frontend(read_target_config(folder))
