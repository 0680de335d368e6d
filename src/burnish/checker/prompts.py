"""Checks what the model is first shown: that it is something, and not the answer."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from burnish.checker.findings import Finding, by_share
from burnish.checker.scripts import answer_of
from burnish.checker.trials import last_asked
from burnish.envs.episode import Question
from burnish.envs.host import Host
from burnish.envs.scripted import questions_for
from burnish.envs.task_images import labelled_input
from burnish.types import Task, as_text

_AT_ONCE, _SECONDS = 32, 2.0
_LONGEST_ANSWER = 2000
_PLAIN_CUES = r"answer|solution|expected|gold|ground.truth|correct|hint"
_FIELD_CUES = r"label|secret|target|output"  # which may also name what is to be extracted
_CUE = re.compile(
    rf"(?:\b(?:{_PLAIN_CUES}|(?P<field>{_FIELD_CUES}))"
    r"(?:[ _](?:answer|output|label|number|word|option|value|text))?"
    r"(?:['\"*]*\s*[:=]|\s+is\b:?|>)|####|\\boxed\{)[\s'\"*(\[]*\Z"
)
_TRAILING = re.compile(r"[?=(\[\n][\s(\[]*\Z")


@dataclass(frozen=True)
class Opening:
    task: Task
    question: Question

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.question.messages)

    def finding(self, check: str, count: int, total: int, message: str, mend: str) -> Finding:
        return Finding(
            check=check,
            severity=by_share(count, total),
            message=message,
            mend=mend,
            task=self.task.where,
            prompt=last_asked(self.question),
        )


async def hear_openings(host: Host, tasks: Sequence[Task]) -> list[Opening]:
    """Calls no scorer. Where episodes are slow to start, it stops early."""
    openings, started = [], time.monotonic()
    for start in range(0, len(tasks), _AT_ONCE):
        batch = tasks[start : start + _AT_ONCE]
        heard = await asyncio.gather(*(questions_for(host, task) for task in batch))
        openings += [
            Opening(t, asked[0]) for t, (asked, _) in zip(batch, heard, strict=True) if asked
        ]
        if time.monotonic() - started > _SECONDS:
            break
    return openings


def suspects(tasks: Sequence[Task], count: int) -> list[Task]:
    """Rows whose own input is blank, or names their answer."""
    blank = [task for task in tasks if _is_blank(task)]
    cued = [task for task in tasks if _cued(as_text(labelled_input(task)), answer_of(task))]
    return blank[:count] + cued[:count]


def find_empty(openings: Sequence[Opening], tasks: Sequence[Task]) -> Iterator[Finding]:
    # Where most inputs are blank, the environment writes its prompts from something else.
    input_is_used = 2 * sum(map(_is_blank, tasks)) < len(tasks)
    empty = [
        opening
        for opening in openings
        if not last_asked(opening.question).strip() or (input_is_used and _is_blank(opening.task))
    ]
    if empty:
        message = f"In {len(empty)} of {len(openings)} tasks tried, the model is asked nothing."
        mend = "Fill in the task's input, and check that run() puts it into a user message."
        yield empty[0].finding("empty-prompt", len(empty), len(openings), message, mend)


def find_leaks(openings: Sequence[Opening]) -> Iterator[Finding]:
    """An answer may rightly be in the prompt, as an option or in a passage, but not marked out."""
    answered = [(one, answer) for one in openings if (answer := answer_of(one.task))]
    texts = [(one.text.casefold(), answer.casefold()) for one, answer in answered]
    leaks = []
    for opening, answer in answered:
        # Worked examples mark their answers too, but they also do so where the gold is another.
        marks = [
            mark
            for mark in _cued(opening.text, answer)
            if not any(other != answer.casefold() and _spans(text, mark) for text, other in texts)
        ]
        if marks:
            leaks.append((opening, marks[0]))
    trailing = [(one, answer) for one, answer in answered if _trails(one.question, answer)]
    if not leaks and len(trailing) >= max(0.9 * len(answered), 4):
        leaks = trailing
    if leaks and len({answer for _, answer in texts}) > 1:
        opening, mark = leaks[0]
        message = (
            f"In {len(leaks)} of {len(answered)} tasks tried, the prompt gives the answer away."
        )
        mend = "Take it out of the prompt, or the model will learn to copy it."
        finding = opening.finding("answer-leak", len(leaks), len(answered), message, mend)
        yield finding.model_copy(update={"detail": f"The prompt has: {mark}"})


def _is_blank(task: Task) -> bool:
    return not (task.input.strip() if isinstance(task.input, str) else task.input)


def _cued(text: str, answer: str) -> list[str]:
    """The passages in which words such as "Answer:" lead up to the answer."""
    text = text.casefold()
    return [
        text[cue.start() : end]
        for start, end in _spans(text, answer.casefold())
        if (cue := _CUE.search(text, max(start - 40, 0), start))
        and not re.match(r"['\"]?\s*(?:or\b|/|\|)", text[end : end + 6])  # "Answer: yes or no"
        and not (cue["field"] and text.count(cue["field"]) > 1)  # the question asks for it
    ]


def _trails(question: Question, answer: str) -> bool:
    text = last_asked(question).rstrip(" \n.)]")
    return text.endswith(answer) and bool(_TRAILING.search(text.removesuffix(answer)[-20:]))


def _spans(text: str, words: str) -> list[tuple[int, int]]:
    """Where `words` stand whole. A pattern for each row would be slow to compile."""
    spans = []
    start = text.find(words) if 0 < len(words) <= _LONGEST_ANSWER else -1
    while start >= 0:
        end = start + len(words)
        if not text[start - 1 : start].isalnum() and not re.match(
            r"\w|[.,]\d", text[end : end + 2]
        ):
            spans.append((start, end))
        start = text.find(words, end)
    return spans
