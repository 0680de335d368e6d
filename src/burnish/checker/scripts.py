"""What the scripted policies say: the gold answer, and the wrong ones."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from burnish.envs.episode import Question
from burnish.envs.scripted import gold_script
from burnish.messages import gold_messages, is_bare, spell_out, tidy_messages
from burnish.types import Message, Task, as_text, split_thinking

GOLD, EMPTY, JUNK, LONG = "gold", "an empty reply", "junk", "a very long reply"
OTHER, ECHO, LISTED = "another task's answer", "the prompt echoed", "all answers listed"
UNREADABLE_CALL, WRONG_CALL = "an unreadable tool call", "a wrong tool call"

_LISTED_ANSWERS, _LONG_WORDS = 20, 1500
_HOLE = "\0"
_REASONING_TAGS = ("think", "thinking", "reasoning", "thought", "scratchpad")
_REASONING = re.compile(rf"</(?:{'|'.join(_REASONING_TAGS)})>", re.IGNORECASE)
# What a prompt may ask an answer to be wrapped in, and the wrapping.
_ASKED_FORMS = (
    (r"\\boxed", r"\\boxed{" + _HOLE + "}"),
    (r"####", f"#### {_HOLE}"),
    (rf"<(?!(?:{'|'.join(_REASONING_TAGS)})>)(\w+)>", rf"<\1>{_HOLE}</\1>"),
    (r"(?i)\b((?:final )?(?:answer|label|result|guess|choice)|final):", rf"\1: {_HOLE}"),
    (r"(?i)(the (?:final )?answer is)", rf"\1 {_HOLE}"),
    (r"""["'`]([A-Z]\w*:?) [<\[.…A-Z]""", rf"\1 {_HOLE}"),
    (r'\{\s*"(\w+)"\s*:\s*"', r'{"\1": "' + _HOLE + '"}'),
    (r'\{\s*"(\w+)"\s*:\s*[^"\s]', r'{"\1": ' + _HOLE + "}"),
    (r"```(\w*)", rf"```\1\n{_HOLE}\n```"),
    (r"\[\[", f"[[{_HOLE}]]"),
)


@dataclass(frozen=True)
class Form:
    """A wrapping for answers. A gold answer is often stored bare, although the prompt asks more."""

    pattern: str = _HOLE

    def around(self, answer: str) -> str:
        return self.pattern.replace(_HOLE, answer)


def forms_asked(opening: Question) -> list[Form]:
    prompt = "\n".join(message["content"] for message in opening.messages)
    found = (m.expand(form) for asked, form in _ASKED_FORMS for m in re.finditer(asked, prompt))
    return [Form(pattern) for pattern in dict.fromkeys(found)][:4]


def has_reasoning(task: Task) -> bool:
    return any(_REASONING.search(message["content"]) for message in gold_messages(task.output))


def answer_of(task: Task) -> str:
    replies = gold_script(gold_messages(task.output))
    return split_thinking(spell_out(replies[-1]))[1].strip() if replies else ""


def gold_replies(task: Task, form: Form) -> list[Message]:
    if is_bare(task.output):
        return [_says(form.around(as_text(task.output)))]
    return gold_script(gold_messages(task.output))


def junk_replies(task: Task, form: Form) -> list[Message]:
    """As long as the gold answer, word for word, so that only its content tells them apart."""
    return [_says(form.around(_scrambled(answer_of(task) or "some words of no use")))]


def wrong_replies(
    task: Task, opening: Question, others: Sequence[Task], form: Form
) -> Iterator[tuple[str, list[Message]]]:
    answer, junk = answer_of(task), junk_replies(task, form)
    yield JUNK, junk
    yield EMPTY, [_says("")]
    differing = {
        text: other
        for other in others
        if (text := answer_of(other)) and text.casefold() != answer.casefold()
    }
    if answer and differing:
        # One that holds the right answer, as 12 holds 2, is not plainly wrong.
        texts = random.Random(task.id).sample(sorted(differing), len(differing))
        texts.sort(key=lambda text: answer.casefold() in text.casefold())
        yield OTHER, gold_replies(differing[texts[0]], form)
        # In the middle, where a scorer that reads the first or the last answer does not find it.
        texts = texts[:_LISTED_ANSWERS]
        listed = [*texts[: len(texts) // 2 + 1], answer, *texts[-(len(texts) // 2 or 1) :]]
        yield LISTED, [_says("\n".join(map(form.around, listed)))]
    asked = [message["content"] for message in opening.messages if message["role"] == "user"]
    if asked and asked[-1].strip() != answer:
        yield ECHO, [_says(asked[-1])]
    if opening.tools:
        yield UNREADABLE_CALL, [_calls('{"x":', ""), *junk]
        yield WRONG_CALL, [_calls("", opening.tools[0]["function"]["name"], "no_such_tool"), *junk]
    yield LONG, [_says(_scrambled(" ".join(["words"] * _LONG_WORDS)))]


def _says(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _calls(text: str, *names: str) -> Message:
    calls = [{"name": name, "arguments": {}} for name in names]
    return tidy_messages([_says(text) | {"tool_calls": calls}])[0]


def _scrambled(text: str) -> str:
    """Of letters that spell no word, and that are seldom the label of an option."""
    rng = random.Random(len(text))
    return "".join(c if c.isspace() else rng.choice("jkqvwxz".replace(c.lower(), "")) for c in text)
