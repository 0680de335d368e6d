"""Checks the course of episodes: roles, the gold's length, its tool calls and per-turn rewards."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from burnish.checker.findings import Finding, Severity
from burnish.checker.scripts import GOLD
from burnish.checker.trials import Trial
from burnish.envs.tools import ERROR_PREFIX
from burnish.messages import is_bare
from burnish.types import Message, Reply, Reward

_TOOL_FAILED = re.compile(rf"{ERROR_PREFIX}(?:\w+(?:Error|Exception): |There is no tool)")
_APPEND = "After each reply, append reply.message, and then the user's or the tools' messages."


def find_role_order(trials: Sequence[Trial]) -> Iterator[Finding]:
    for trial in trials:
        for turn, messages in enumerate(_conversations(trial)):
            if flaw := _role_flaw(messages, trial.script.given[:turn]):
                roles = ", ".join(message["role"] for message in messages[-12:])
                detail = f"After {turn} of the model's replies, the roles end with: {roles}."
                yield trial.finding("role-order", *flaw, _APPEND, detail=detail)
                return


def _conversations(trial: Trial) -> Iterator[list[Message]]:
    script = trial.script
    yield from (question.messages for question in script.questions)
    if isinstance(trial.ending, Reward) and trial.ending._closing and script.questions:
        last = script.questions[-1]
        asked = last.messages if last.prefill is None else last.messages[:-1]
        yield [*asked, script.given[-1].message, *trial.ending._closing]


def _role_flaw(messages: list[Message], earlier: list[Reply]) -> tuple[Severity, str] | None:
    last = messages[-1]
    finished = earlier[-1].message["content"].strip() if earlier else ""
    if finished and last["role"] == "assistant" and last["content"].strip() == finished:
        return "fail", "The model is asked to go on from its own finished reply."
    for place, (before, message) in enumerate(pairwise([{"role": None}, *messages])):
        roles = before["role"], message["role"]
        if roles[1] == "system" and roles[0] not in (None, "system"):
            return (
                "warn",
                "A system message follows others, where many templates drop or refuse it.",
            )
        if roles[1] == "tool" and roles[0] not in ("assistant", "tool"):
            return "warn", "A tool's result does not follow the reply that called the tool."
        if roles == ("assistant", "assistant"):
            return "warn", "Two assistant messages follow each other."
        if roles == ("user", "user") and earlier and not _shows_a_reply(messages):
            return "warn", "The conversation grows, but the model's replies are left out of it."
        calls = len(message.get("tool_calls", ()))
        following = messages[place + 1 : place + 1 + calls]
        if calls and (not following or following[0]["role"] == "assistant"):
            return "warn", "A tool call gets no result."
    return None


def _shows_a_reply(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" for message in messages)


def find_gold_misfits(trials: Sequence[Trial], max_turns: int, sft: bool) -> Iterator[Finding]:
    golds = [trial for trial in trials if trial.kind == GOLD and not trial.fault]
    # A bare answer makes no claim to be a whole episode, unless it is to be trained on as one.
    short = [
        t
        for t in golds
        if t.script.asked > len(t.probe.replies) and (sft or not is_bare(t.task.output))
    ]
    if short:
        yield short[0].finding(
            "gold-runs-out",
            "warn",
            f"In {len(short)} of {len(golds)} tasks, the gold ran out and the episode went on.",
            "Give the gold a reply for every turn, or end the episode when the task is done.",
        )
    if long := [t for t in golds if len(t.probe.replies) > min(t.script.asked, max_turns)]:
        replies, played = len(long[0].probe.replies), min(long[0].script.asked, max_turns)
        cap = "train.max_turns" if played == max_turns else "the environment's own limit on turns"
        yield long[0].finding(
            "gold-too-long",
            "warn",
            f"In {len(long)} of {len(golds)} tasks, the episode ended before the gold did: "
            f"here after {played} of its {replies} replies.",
            f"Raise {cap}, or shorten the gold.",
        )
    failed = [(trial, error) for trial in golds if (error := _tool_error(trial))]
    if failed and 2 * len(failed) >= len(golds):
        message = f"In {len(failed)} of {len(golds)} tasks, a gold tool call got an error."
        mend = "Correct the tool, or the call in the gold."
        yield failed[0][0].finding("crash", "warn", message, mend, detail=failed[0][1])


def _tool_error(trial: Trial) -> str | None:
    messages = trial.script.questions[-1].messages if trial.script.questions else []
    results = (message["content"] for message in messages if message["role"] == "tool")
    return next(filter(_TOOL_FAILED.match, results), None)


def find_per_turn_flaws(trials: Sequence[Trial], per_turn: bool | None) -> Iterator[Finding]:
    """`per_turn` is whether they are trained on, or None where no config says."""
    scored = [(trial, trial.ending) for trial in trials if isinstance(trial.ending, Reward)]
    given = [(trial, list(r.per_turn)) for trial, r in scored if r.per_turn is not None]
    if wrong := [(trial, row) for trial, row in given if len(row) != trial.script.asked]:
        trial, row = wrong[0]
        yield trial.finding(
            "per-turn-length",
            "warn" if per_turn is False else "fail",
            f"In {len(wrong)} of {len(given)} episodes, per_turn does not match the turns: "
            f"here it has {len(row)} reward(s) for {trial.script.asked}.",
            "Give exactly one reward for each call of the policy.",
            detail=f"per_turn = {row}",
        )
    elif per_turn and scored and not given:
        yield scored[0][0].finding(
            "per-turn-length",
            "fail",
            'credit_assignment is "per_turn", and no episode gave per-turn rewards.',
            "Return Reward(score, per_turn=[…]), or remove train.credit_assignment.",
        )
    elif given and not per_turn:
        yield Finding(
            check="per-turn-unused",
            severity="info",
            message="The environment gives per-turn rewards, which are not trained on by default.",
            mend='To train on them, set train.credit_assignment = "per_turn".',
        )
