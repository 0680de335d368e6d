"""What the scripted policies say: the gold answer, and the wrong ones."""

import random
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from burnish.checker.forms import Form
from burnish.envs.episode import Question
from burnish.envs.gold import gold_replies
from burnish.messages import gold_messages, is_bare, spell_out, tidy_messages
from burnish.types import Message, Task, split_thinking

GOLD, EMPTY, JUNK, LONG = "gold", "an empty reply", "junk", "a very long reply"
OTHER, ECHO, LISTED = "another task's answer", "the prompt echoed", "all answers listed"
UNREADABLE_CALL, WRONG_CALL = "an unreadable tool call", "a wrong tool call"
STRAY = "a stray JSON value"

_LISTED_ANSWERS, _LONG_WORDS = 20, 1500
_REASONING = re.compile(r"</(?:think|thinking|reasoning|thought|scratchpad)>", re.IGNORECASE)


def has_reasoning(task: Task) -> bool:
    return any(_REASONING.search(message["content"]) for message in gold_messages(task.output))


def answer_of(task: Task, form: Form | None = None) -> str:
    if form and is_bare(task.output):
        return split_thinking(form.read(task.output))[1].strip()
    replies = gold_replies(task)
    return split_thinking(spell_out(replies[-1]))[1].strip() if replies else ""


def gold_script(task: Task, form: Form) -> list[Message]:
    return [_says(form.of(task.output))] if is_bare(task.output) else gold_replies(task)


def junk_script(task: Task, form: Form) -> list[Message]:
    """As long as the gold answer, word for word, so that only its content tells them apart."""
    return [_says(form.around(_scrambled(answer_of(task, form) or "some words of no use")))]


def stray_values(form: Form) -> Iterator[tuple[str, list[Message]]]:
    """They get past a parser, and are not what the code after it expects."""
    yield from ((STRAY, [_says(form.around(value))]) for value in ("42", "[]", "{}"))


def guesses(opening: Question) -> Iterator[list[Message]]:
    prompt = " ".join(message["content"] for message in opening.messages)
    words = list(dict.fromkeys(re.findall(r"\w+", prompt)))
    yield from ([_says(word)] for word in dict.fromkeys([*"ABCDE", *words[:10], *words[-10:]]))


def wrong_scripts(
    task: Task, opening: Question, others: Sequence[Task], form: Form
) -> Iterator[tuple[str, list[Message]]]:
    answer, junk = answer_of(task, form), junk_script(task, form)
    yield JUNK, junk
    yield EMPTY, [_says("")]
    differing = {
        text: other
        for other in others
        if (text := answer_of(other, form)) and _value(text) != _value(answer)
    }
    if answer and differing:
        # One that holds the right answer, as 12 holds 2, is not plainly wrong.
        texts = random.Random(task.id).sample(sorted(differing), len(differing))
        texts.sort(key=lambda text: answer.casefold() in text.casefold())
        yield OTHER, gold_script(differing[texts[0]], form)
        # In the middle, where a scorer that reads the first or the last answer does not find it.
        texts = texts[:_LISTED_ANSWERS]
        listed = [*texts[: len(texts) // 2 + 1], answer, *texts[-(len(texts) // 2 or 1) :]]
        yield LISTED, [_says("\n".join(map(form.around, listed)))]
    asked = [message["content"] for message in opening.messages if message["role"] == "user"]
    # In proofreading, say, the prompt is nearly the answer.
    if asked and SequenceMatcher(None, asked[-1][:2000], answer[:2000]).ratio() < 0.8:
        yield ECHO, [_says(asked[-1])]
    if opening.tools:
        yield UNREADABLE_CALL, [_calls('{"x":', ""), *junk]
        yield WRONG_CALL, [_calls("", opening.tools[0]["function"]["name"], "no_such_tool"), *junk]
    yield LONG, [_says(_scrambled(" ".join(["words"] * _LONG_WORDS)))]


def _value(answer: str) -> object:
    return float(answer) if re.fullmatch(r"-?\d*\.?\d+", answer) else answer.casefold()


def _says(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _calls(text: str, *names: str) -> Message:
    calls = [{"name": name, "arguments": {}} for name in names]
    return tidy_messages([_says(text) | {"tool_calls": calls}])[0]


def _scrambled(text: str) -> str:
    """Of letters that spell no word, and that are seldom the label of an option."""
    rng = random.Random(len(text))
    return "".join(c if c.isspace() else rng.choice("jkqvwxz".replace(c.lower(), "")) for c in text)
