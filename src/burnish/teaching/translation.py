"""A turn of the student's, as the teacher would have seen and written it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from burnish.messages import with_system
from burnish.teaching.alignment import shared_spans, spell
from burnish.templates.chat import ChatTemplate, Prompt
from burnish.templates.rendering import GREETING, opened_thinking
from burnish.types import CLOSE_THINKING, OPEN_THINKING, Ids, Message, Turn

_TAG_TOKENS = 16  # enough for a thinking tag and its spacing, in single bytes
_ANSWER: Message = {"role": "assistant", "content": "Hello"}
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"count": 2}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "", "parameters": {}}}


class Translated(NamedTuple):
    prompt: Ids
    reply: Ids
    spans: list[tuple[slice, slice]]  # of the student's reply and of this one, for the same text
    gap_tokens: int = 0  # with which this one starts, and that hold only its template's spacing

    def starts(self, tokens: int) -> tuple[int | None, ...]:
        """For each of the student's tokens that starts a span, where that starts in this reply."""
        starts = {ours.start: max(theirs.start, self.gap_tokens) for ours, theirs in self.spans}
        return tuple(map(starts.get, range(tokens)))


@dataclass(frozen=True)
class Translator:
    student: ChatTemplate
    teacher: ChatTemplate
    system: str | None = None  # for the teacher alone
    same_model: bool = False

    @cached_property
    def same_tokens(self) -> bool:
        return bool(self.student.tokenizer.get_vocab() == self.teacher.tokenizer.get_vocab())

    @cached_property
    def end_ids(self) -> tuple[int, int]:
        """With which each template ends a turn."""
        student, teacher = self._written(_ANSWER)
        return student[-1], teacher[-1]

    @cached_property
    def _gaps(self) -> list[str]:
        pairs = zip((self.student, self.teacher), self._written(_ANSWER), strict=True)
        texts = [spell(one.decode, one.prompt([GREETING]).ids, ids).text for one, ids in pairs]
        return [text.removesuffix(text.lstrip()) for text in texts]

    @property
    def writes_calls_alike(self) -> bool:
        student, teacher = self._written(_ANSWER | {"content": "", "tool_calls": [_CALL]})
        texts = (self.student.decode(student[:-1]), self.teacher.decode(teacher[:-1]))
        return len({"".join(text.split()) for text in texts}) == 1

    def prompt(self, turn: Turn) -> Ids:
        assert turn.question
        messages, tools = turn.question.messages, turn.question.tools
        own = self.teacher.prompt(with_system(messages, self.system), tools)
        if self.same_model and own.ids == self.student.prompt(messages, tools).ids:
            return turn.prompt  # which spells earlier replies as they were sampled
        return own.ids if own.begun else self._thinking_as_the_student(own, turn)

    def translate(self, turn: Turn) -> Translated:
        """An end of turn becomes the teacher's own, in a span to itself, so that it is taught."""
        prompt, sample = self.prompt(turn), turn.sample
        ends = sample.finish_reason == "stop" and not sample.stop_sequence
        body = sample.tokens[:-1] if ends else sample.tokens
        gap_tokens = 0
        if self.same_tokens:
            reply, spans = body, [(slice(n, n + 1),) * 2 for n in range(len(body))]
        else:
            is_begun = turn.question and turn.question.prefill
            our_gap, their_gap = ("", "") if is_begun else self._gaps
            ours = spell(self.student.decode, turn.prompt, body).without(our_gap)
            reply = self.teacher.encode_rest(their_gap + ours.text) if body else ()
            theirs = spell(self.teacher.decode, prompt, reply).without(their_gap)
            spans, gap_tokens = shared_spans(ours, theirs), theirs.cuts.get(0, 0)
        if ends:
            spans.append((slice(len(body), None), slice(len(reply), None)))
            is_usual = sample.tokens[-1] == self.end_ids[0] or not self.same_tokens
            reply += (self.end_ids[1] if is_usual else sample.tokens[-1],)
        return Translated(prompt, reply, spans, gap_tokens)

    def counterparts(self) -> tuple[list[int], list[int]]:
        """For each teacher's token, the longest of the student's that its text starts with, or -1.

        The second list is for the first token of a reply, where each template has its own spacing.
        """
        ours, theirs = _token_texts(self.student), _token_texts(self.teacher)
        spelling = {text: token for token, text in reversed(list(enumerate(ours))) if text}
        our_gap, their_gap = self._gaps

        def longest(text: str) -> int:
            prefixes = (text[:length] for length in range(len(text), 0, -1))
            return next((spelling[prefix] for prefix in prefixes if prefix in spelling), -1)

        bare = (text.removeprefix(their_gap) for text in theirs)
        tables = list(map(longest, theirs)), [longest(text and our_gap + text) for text in bare]
        for table in tables:
            table[self.end_ids[1]] = self.end_ids[0]
        return tables

    def _thinking_as_the_student(self, own: Prompt, turn: Turn) -> Ids:
        """Only one of the two templates may open the reasoning in its prompt."""
        decode, encode = self.student.decode, self.teacher.encode_rest
        ours, theirs = (
            opened_thinking(decode(turn.prompt[-_TAG_TOKENS:])),
            opened_thinking(own.text),
        )
        if bool(ours) == bool(theirs):
            return own.ids
        if ours:
            return own.ids + encode(ours)
        if decode(turn.sample.tokens[:_TAG_TOKENS]).lstrip().startswith(OPEN_THINKING):
            return own.ids[: -len(encode(theirs))]
        return own.ids + encode(f"\n{CLOSE_THINKING}\n\n")

    def _written(self, reply: Message) -> list[Ids]:
        tools = [_TOOL] if "tool_calls" in reply else []
        templates = (self.student, self.teacher)
        return [one.gold_turn([GREETING], reply, tools).sample.tokens for one in templates]


def _token_texts(template: ChatTemplate) -> list[str]:
    """As each reads within a text. Special tokens, and parts of a character, have none."""
    tokenizer, before = template.tokenizer, template.encode_rest("a")
    pairs = [[*before, token] for token in range(max(tokenizer.get_vocab().values()) + 1)]
    lead = len(tokenizer.decode(list(before)))
    texts = tokenizer.batch_decode(
        pairs, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return ["" if "\ufffd" in text else text[lead:] for text in texts]
