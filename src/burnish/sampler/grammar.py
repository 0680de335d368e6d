"""Turns `structured_outputs` into a grammar, and that into llguidance's matchers."""

import json
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.hf import from_tokenizer

from burnish.config.structure import StructureConfig
from burnish.types import Ids

# Bounded, or a model could write nothing but spacing until it is cut off.
_JSON_SPACING = r" |\n[ \t]{0,24}"
_SPACING_AFTER_THINKING = r"/[ \n]{1,4}/?"
# With forcing, text that spells a special token can be written only as that token.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Grammar(NamedTuple):
    answer: str  # what follows `answer:` in llguidance's Lark
    may_think: bool  # whether a reply may open its reasoning by itself

    @classmethod
    def of(cls, structure: StructureConfig, may_think: bool = False) -> "Grammar":
        if structure.regex:
            return cls(f"/{regex_to_lark(structure.regex, 'd')}/", may_think)
        if structure.choice:  # as one terminal, since a rule's alternatives are limited
            texts = (json.dumps(text, ensure_ascii=False) for text in structure.choice)
            return cls(f"CHOICE\nCHOICE: {' | '.join(texts)}", may_think)
        schema = json.loads(structure.json_schema or '{"type": "object"}')
        if isinstance(options := schema.get("x-guidance", {}), dict):
            spaced = options.get("whitespace_flexible", True)
            schema["x-guidance"] = (
                {"whitespace_pattern": _JSON_SPACING} if spaced else {}
            ) | options
        return cls(f"%json {json.dumps(schema)}", may_think)

    @classmethod
    def read(cls, written: str) -> "Grammar":
        return cls(*json.loads(written))

    def written(self) -> str:
        """For `Sampling.grammar`."""
        return json.dumps(self)


class Vocabulary:
    """A tokenizer as llguidance sees it. Get one from `vocabulary_of`: it is slow to build."""

    def __init__(self, tokenizer: Any, end: int | None) -> None:
        self.tokens = from_tokenizer(tokenizer, eos_token=end)
        self._ids = {self.tokens.decode_bytes([i]): i for i in range(self.tokens.vocab_size)}
        self._compiled = lru_cache(maxsize=8)(self._compile)
        self.running_past = cache(self._running_past)

    def matcher(self, grammar: Grammar, after_thinking: bool = False, gap: str = "") -> LLMatcher:
        spacing = _SPACING_AFTER_THINKING if after_thinking else gap and f"{json.dumps(gap)}?"
        return self._compiled(grammar.answer, spacing).deep_copy()

    def starting(self, text: bytes) -> Iterator[int]:
        """The tokens that spell some of the start of `text`, special ones included."""
        starts = (text[:size] for size in range(1, len(text) + 1))
        return (self._ids[start] for start in starts if start in self._ids)

    def _running_past(self, text: bytes) -> list[int]:
        """The tokens that spell `text`, and then more than spacing."""
        pieces = self._ids.items()
        return [i for piece, i in pieces if piece.startswith(text) and piece[len(text) :].strip()]

    def _compile(self, answer: str, spacing: str) -> LLMatcher:
        lark = f"{_OPTIONS}\nstart: {spacing} answer\nanswer: {answer}"
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.tokens, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)


_built, _building = lru_cache(maxsize=2)(Vocabulary), threading.Lock()


def vocabulary_of(tokenizer: Any, stop_ids: Ids) -> Vocabulary:
    """One for all stop ids, which a `Constraint` applies itself. llguidance only needs some end."""
    end = tokenizer.eos_token_id
    if end is None:
        end = next((token for token in stop_ids if token < len(tokenizer)), None)
    with _building:
        return _built(tokenizer, end)
