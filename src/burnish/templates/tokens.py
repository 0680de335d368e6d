"""Text to ids and back, such that no message can write a special token by spelling it out."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from burnish.images import with_placeholders
from burnish.templates.decoding import text_of
from burnish.types import CLOSE_THINKING, OPEN_THINKING, Ids

# A Unicode noncharacter. Put inside a special token that a message spells out, it makes the
# tokenizer read that as ordinary text, so that no message can end its own turn.
BREAK = "\ufdd0"


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special and len(token.content) > 1}
        self._special = _any_of(special - {OPEN_THINKING, CLOSE_THINKING})
        self.added = _any_of({token.content for token in added})

    def defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> Ids:
        first, *others = text.split(BREAK)
        # The template writes any beginning-of-text token itself.
        ids = tuple(self._tokenizer.encode(first, add_special_tokens=False, verbose=False))
        return ids + tuple(token for other in others for token in self.encode_rest(other))

    def encode_rest(self, text: str) -> Ids:
        """Encodes text that follows other text: SentencePiece would open it with a space."""
        # Older ones add a space after a special token too, and a newline may merge with the text.
        for anchor in ("\n", self._tokenizer.eos_token or ""):
            head, ids = self.encode(anchor), self.encode(anchor + text)
            if ids[: len(head)] == head:
                break
        return ids[len(head) :]

    @cached_property
    def beginning(self) -> Ids:
        """The BOS, if the tokenizer opens a text with one."""
        first = self._tokenizer.encode("a")[0]
        return (first,) if first == self._tokenizer.bos_token_id else ()

    def decode(self, ids: Sequence[int]) -> str:
        return text_of(self._tokenizer, list(with_placeholders(ids)))

    def largest_ordinary_id(self) -> int:
        vocabulary = self._tokenizer.get_vocab().items()
        return int(max(id_ for token, id_ in vocabulary if not self._special.fullmatch(token)))


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
