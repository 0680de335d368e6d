"""Tokens as text and bytes, for logprobs."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from burnish.sampler.grammar import vocabulary_of
from burnish.templates.decoding import UNFINISHED, text_of
from burnish.types import Ids


class Speller:
    def __init__(self, tokenizer: Any, end_ids: Ids) -> None:
        self._tokenizer, self._end_ids = tokenizer, end_ids
        # Decoded alone, SentencePiece drops a leading space.
        self._anchor: Ids = tuple(tokenizer.encode("a", add_special_tokens=False))
        self.text, self.bytes = cache(self._text), cache(self._bytes)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return text_of(self._tokenizer, ids, skip_special_tokens)

    def _text(self, token: int) -> str:
        return self.decode((*self._anchor, token)).removeprefix(self.decode(self._anchor))

    def _bytes(self, token: int) -> list[int] | None:
        if UNFINISHED not in self.text(token):
            return list(self.text(token).encode())
        try:
            return list(vocabulary_of(self._tokenizer, self._end_ids).tokens.decode_bytes([token]))
        except ValueError:  # llguidance cannot read this tokenizer
            return None
