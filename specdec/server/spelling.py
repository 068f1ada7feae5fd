"""Single tokens as logprobs show them. Their text alone would not do, since a token may be part of a character."""

import re
from functools import cache

from transformers.convert_slow_tokenizer import bytes_to_unicode

from specdec.targets.frontend import Frontend


class Spelling:
    def __init__(self, frontend: Frontend) -> None:
        self.tokenizer = frontend.tokenizer
        self.added = {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}
        decoder = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "decoder", None)
        self.alphabet = {letter: byte for byte, letter in bytes_to_unicode().items() if "ByteLevel" in repr(decoder)}
        self.bytes_of = cache(self.spell)

    def spell(self, token: int) -> bytes:
        if token in self.added:
            return self.added[token].encode()
        piece = self.tokenizer.convert_ids_to_tokens(token) or ""  # a head may have more rows than there are tokens
        if self.alphabet and all(letter in self.alphabet for letter in piece):
            return bytes(self.alphabet[letter] for letter in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def text_of(self, token: int) -> str:
        content = self.bytes_of(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
