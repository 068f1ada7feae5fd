"""From a user's prompt to token ids and image tiles, and from token ids back to text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import AutoTokenizer

from specdec.errors import SpecdecError, first_line, require
from specdec.storage.images import open_image
from specdec.targets.chat_template import ChatTemplate
from specdec.targets.config import TargetConfig
from specdec.targets.generation_config import read_generation
from specdec.targets.messages import Chat, Message, is_list_of, normalized

# uint8 [3, H, W] each, in the order of the image tokens; stacked where the target gives them all one size
Tiles = Tensor | list[Tensor]


class TileSpan(NamedTuple):
    """The tokens of a prompt that stand for a tile, and a hash of its pixels."""

    start: int
    end: int
    digest: str


@dataclass
class EncodedPrompt:
    token_ids: list[int]
    tiles: Tiles | None = None
    hint: Sequence[int] = ()  # the tokens of text that the output is expected to hold
    opens_reply: bool = False  # whether the output starts a message of its own, and does not continue the text
    tile_spans: Sequence[TileSpan] = ()  # made with the tiles, since hashing takes milliseconds
    cache_salt: str = ""  # prompts share a prefix only if this is the same


Prompt = str | Sequence[int] | Sequence[Message] | Chat | EncodedPrompt
Expected = str | Sequence[int]


class Frontend:
    def __init__(self, config: TargetConfig, generation_config: str | None = None) -> None:
        """`generation_config` is ignore or apply. None ignores it too, but without naming its settings."""
        self.config = config
        self.processor: Any = None
        self.tokenizer: Any = None
        try:
            if (folder := config.tokenizer_folder) or config.reads_images:
                source = config.source if folder == config.folder else None
                self.tokenizer = AutoTokenizer.from_pretrained(
                    folder or config.folder, config=source, trust_remote_code=False
                )
            if config.image_family and config.reads_images:
                self.processor = config.image_family.load_processor(config, self.tokenizer)
        except SpecdecError:
            raise
        except Exception as error:  # the tokenizers package raises plain Exceptions
            raise SpecdecError(f"{config.name} has no usable tokenizer or processor ({first_line(error)}).") from error
        # The processor's template comes before the tokenizer's, but an adapter's before its base's.
        if self.processor is not None and (folder == config.processor_folder or not self.tokenizer.chat_template):
            self.tokenizer.chat_template = self.processor.chat_template
        has_template = self.tokenizer is not None and self.tokenizer.chat_template
        self.template = ChatTemplate(self.tokenizer, only_parts=config.reads_images) if has_template else None

        ends = config.eos_token_ids | {getattr(self.tokenizer, "eos_token_id", None)}
        self.eos_token_ids = frozenset(token for token in ends if token is not None and 0 <= token < config.vocab_size)
        self.unprinted = self.eos_token_ids | self.special_tokens()
        self.hidden_names = {token: self.spell([token]) for token in self.unprinted}
        self.generation = read_generation(config, self.eos_token_ids, generation_config)

    def special_tokens(self) -> set[int]:
        """Those that transformers skips. But a parser's markup is its output, though it is marked special too."""
        if self.tokenizer is None:
            return set()
        marked = {token: added.content for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        may_parse = self.config.reads_images or "<doctag>" in marked.values()
        return set(self.tokenizer.all_special_ids).union(() if may_parse else marked)

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        given: Any = prompt.tolist() if isinstance(prompt, Tensor | np.ndarray) else prompt
        if isinstance(given, EncodedPrompt):
            return given
        if isinstance(given, str):
            encoded = EncodedPrompt(self.tokenize(given, add_special_tokens=True))
        elif is_list_of(given, Integral):
            encoded = EncodedPrompt([int(token) for token in given])
        elif is_list_of(given, Mapping) or isinstance(given, Chat):
            encoded = self.encode_chat(given)
        else:
            raise SpecdecError("A prompt must be a string, a list of token ids, a list of chat messages or a Chat.")
        ids, size = encoded.token_ids, self.config.vocab_size
        require(ids, "A prompt is empty: give at least one token.")
        require(min(ids) >= 0 and max(ids) < size, f"A prompt has a token id outside the vocabulary, 0 to {size - 1}.")
        return encoded

    def encode_chat(self, chat: Chat | Sequence[Message], /, **variables: object) -> EncodedPrompt:
        """`variables` go with a list of messages to the chat template, as `enable_thinking` does."""
        chat = chat if isinstance(chat, Chat) else Chat(chat, None, variables)
        messages, images = normalized(chat.messages)
        require(self.processor or not images, self.config.no_images)
        self.require_tokenizer()
        if self.template is None:  # a base model: one user turn can only mean its text
            text = messages[0]["content"] or ""
            lone = len(messages) == 1 and messages[0]["role"] == "user" and not images and not chat.tools
            require(lone, f"{self.config.name} has no chat template: give each prompt as one piece of text.")
            return EncodedPrompt(self.tokenize(text if isinstance(text, str) else text.text, add_special_tokens=True))
        text, tiles = self.template.render(messages, chat), None
        if images and (family := self.config.image_family):
            marker = self.processor.image_token
            require(
                text.count(marker) == len(images), f"A message's text holds {marker}, which marks images: remove it."
            )
            text, tiles = family.lay_out_images(self.processor, text, [open_image(source) for source in images])
        ids = self.tokenize(text, add_special_tokens=False)
        spans = () if tiles is None else tile_spans(ids, tiles, self.config.source.image_token_id)
        return EncodedPrompt(ids, tiles, opens_reply=True, tile_spans=spans)

    def encode_hint(self, hint: Expected) -> list[int]:
        given: Any = hint.tolist() if isinstance(hint, Tensor | np.ndarray) else hint
        size = self.config.vocab_size
        if isinstance(given, str):
            # It is only a guess, so what the target could never write is dropped and not refused.
            ids = self.tokenize(given.encode(errors="ignore").decode(), add_special_tokens=False) if given else []
            return [token for token in ids if token < size]
        require(
            is_list_of(given, Integral) and all(0 <= token < size for token in given),
            f"A hint must be a string, or a list of token ids from 0 to {size - 1}.",
        )
        return [int(token) for token in given]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        self.require_tokenizer()
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError("A prompt holds half of a surrogate pair: give valid Unicode.") from error
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        hidden = self.hidden_tokens(skip_special_tokens)
        return self.spell([token for token in token_ids if token not in hidden])

    def hidden_tokens(self, skip_special_tokens: bool) -> frozenset[int]:
        return self.unprinted if skip_special_tokens else self.eos_token_ids

    def spell(self, token_ids: list[int]) -> str:
        """The text of all these tokens, special or not. Without a tokenizer there is none."""
        return "" if self.tokenizer is None else self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def require_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise SpecdecError(f"{self.config.name} has no tokenizer: use token ids, or add its tokenizer files.")


def stored_channels(tiles: Tensor) -> Tensor:
    """[..., 3, H, W], or [..., 1, H, W] of grey tiles whose channels are views of one. That is all that need travel."""
    return tiles[..., :1, :, :] if tiles.stride(-3) == 0 else tiles


def tile_spans(token_ids: list[int], tiles: Tiles, marker: int) -> list[TileSpan]:
    """A tile is a run of markers. Where a template puts nothing between two, each tile is said to span all the rest."""
    runs = np.flatnonzero(np.diff(np.equal(token_ids, marker), prepend=False, append=False)).reshape(-1, 2).tolist()
    if len(runs) != len(tiles):
        runs = [[runs[0][0] if runs else 0, len(token_ids)]] * len(tiles)
    return [TileSpan(start, end, tile_digest(tile)) for (start, end), tile in zip(runs, tiles, strict=True)]


def tile_digest(tile: Tensor) -> str:
    """A grey tile's is of one channel, also where it is stored as three, as it is beside another image's tiles."""
    planes = stored_channels(tile).contiguous().numpy()
    if all(np.array_equal(planes[0], other) for other in planes[1:]):
        planes = planes[:1]
    return f"{sha256(planes.data).hexdigest()}{list(planes.shape)}"
