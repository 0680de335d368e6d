"""Applies a request's stop sequences and grammar to its reply, a token at a time."""

from functools import partial
from typing import Any

from burnish.model.distribution import pack
from burnish.sampler.constraint import Constraint
from burnish.sampler.grammar import Grammar, vocabulary_of
from burnish.sampler.protocol import Request
from burnish.sampler.text import AnswerStream, StopFinder, TextStream
from burnish.templates.decoding import text_of


class Guide:
    def __init__(self, request: Request, tokenizer: Any, width: int) -> None:
        sampling = self._sampling = request.sampling
        decode = partial(text_of, tokenizer)
        self._is_raw = request.is_raw
        continues = request.is_raw or request.begun or request.gap
        self._text = TextStream(decode, request.prompt[-1:] if continues else ())
        self._answer = AnswerStream(request.begun, request.gap)
        self._stops = StopFinder(sampling.stop_sequences)
        self._width, self._constraint = width, None
        if sampling.grammar:
            grammar = Grammar.read(sampling.grammar)
            vocabulary = vocabulary_of(tokenizer, sampling.stop_ids)
            self._constraint = Constraint(grammar, vocabulary, request, self._answer)

    def allowed(self, index: int) -> bytes | None:
        """For the reply's token number `index`. Raises Unscored if the grammar has a dead end."""
        if not self._constraint:
            return None
        flags = self._constraint.allowed(self._width)
        unbarred = flags.copy()
        unbarred[list(self._sampling.barred(index))] = False
        return pack(unbarred if unbarred.any() else flags)

    def add(self, token: int) -> str | None:
        """The stop sequence that ends the reply here, if one does."""
        text, constraint = self._text.add(token), self._constraint
        answered = text if self._is_raw else self._answer.add(text)
        if constraint:
            constraint.add(token, answered)
        if self._answer.thinking:  # what it took for an answer was the start of the opening tag
            self._stops.forget()
        for back, stop in self._stops.add(answered):
            if not constraint or constraint.is_complete(without=back):
                return stop
        return None
