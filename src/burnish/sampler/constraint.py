"""Holds one reply to a grammar: which tokens may come next."""

import numpy as np

from burnish.errors import Unscored, shorten
from burnish.model.distribution import Flags
from burnish.sampler.grammar import Grammar, Vocabulary
from burnish.sampler.protocol import Request
from burnish.sampler.text import AnswerStream
from burnish.types import CLOSE_THINKING, OPEN_THINKING


class Constraint:
    """Reasoning is free until it closes. A tool call is free once it has named its tool."""

    def __init__(
        self, grammar: Grammar, vocabulary: Vocabulary, request: Request, answer: AnswerStream
    ) -> None:
        self._grammar, self._vocabulary, self._answer = grammar, vocabulary, answer
        self._stop_ids, self._calls = list(request.sampling.stop_ids), request.calls
        self._gap = request.gap
        self._thinking, self._calling = answer.thinking, False
        self._unchecked = ""  # the answer's text that the lagging matcher has yet to read
        self._start_answer(answer.prefilled)

    def allowed(self, width: int) -> Flags:
        """Raises Unscored at a dead end."""
        if self._calling:
            return np.ones(width, np.bool_)
        size = max(width, self._vocabulary.tokens.vocab_size)
        flags = self._in_thinking(size) if self._thinking else self._in_answer(size)
        if not flags[:width].any():
            problem = shorten(self._matcher.get_error() or "no token fits", 300)
            raise Unscored(f"The reply cannot go on under structured_outputs: {problem}")
        return flags[:width]

    def add(self, token: int, answered: str) -> None:
        """`answered` is what the token has added to the answer's text."""
        if self._thinking and not self._answer.thinking:
            self._thinking = False
            self._start_answer("")
        elif not (self._thinking or self._calling):
            self._matcher.consume_token(token)
            self._unchecked += answered
            if self._exits:
                self._follow_exits(self._vocabulary.tokens.decode_bytes([token]))

    def is_complete(self, without: int) -> bool:
        """Whether the answer would be, `without` its last characters."""
        if self._calling:
            return True
        if (size := len(self._unchecked) - without) < 0:
            return False
        checked, self._unchecked = self._unchecked[:size], self._unchecked[size:]
        self._lagging.consume_tokens(self._vocabulary.tokens.greedy_tokenize(checked))
        return not self._lagging.is_error() and self._lagging.is_accepting()

    def _start_answer(self, prefilled: str) -> None:
        has_thought = self._answer.has_thought
        self._matcher = self._vocabulary.matcher(self._grammar, has_thought, self._gap)
        self._matcher.consume_tokens(self._vocabulary.tokens.greedy_tokenize(prefilled))
        self._lagging, self._unchecked = self._matcher.deep_copy(), ""
        may_think = self._grammar.may_think and not has_thought
        # What the reply may begin with instead of an answer.
        self._exits = [text.encode() for text in (*self._calls, *[OPEN_THINKING] * may_think)]
        self._said, self._may_break_line = b"", may_think
        self._follow_exits(prefilled.encode())
        if prefilled and self._matcher.is_error() and not self._exits:
            raise Unscored(f"The prefill {shorten(prefilled)!r} does not fit structured_outputs.")

    def _follow_exits(self, piece: bytes) -> None:
        self._may_break_line &= not piece
        said = self._said = (self._said + piece).lstrip()
        self._exits = [one for one in self._exits if one[: len(said)] == said[: len(one)]]
        if taken := [one for one in self._exits if said.startswith(one)]:
            self._thinking = taken[0] == OPEN_THINKING.encode()
            self._calling = not self._thinking

    def _in_thinking(self, size: int) -> Flags:
        flags = np.arange(size) < self._vocabulary.tokens.vocab_size
        flags[self._stop_ids] = False
        # A token that both ended the tag and began the answer would get past the grammar.
        for cut in range(len(CLOSE_THINKING)):
            if self._answer.recent.endswith(CLOSE_THINKING[:cut]):
                flags[self._vocabulary.running_past(CLOSE_THINKING[cut:].encode())] = False
        return flags

    def _in_answer(self, size: int) -> Flags:
        bitmap = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        alive = not self._matcher.is_error()
        flags = np.unpackbits(bitmap, count=size, bitorder="little").view(np.bool_) & alive
        for text in self._exits:
            flags[list(self._vocabulary.starting(text[len(self._said) :]))] = True
        if self._may_break_line:  # as some models do before they open their reasoning
            flags[list(self._vocabulary.starting(b"\n"))] = True
        flags[self._vocabulary.tokens.eos_tokens] = False
        flags[self._stop_ids] = alive and self._matcher.is_accepting()
        return flags
