"""Scores an adapter, or the base model, on the held-out tasks."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from burnish.envs.data.raw_text import is_raw
from burnish.envs.host import Host
from burnish.training.feeds import Grading
from burnish.training.problems import Problem
from burnish.training.rollouts import Player, play
from burnish.training.verdict import Outcome
from burnish.types import Example, Rollout

if TYPE_CHECKING:
    from burnish.learner.learner import Learner


async def evaluate(
    host: Host,
    problems: Sequence[Problem],
    player: Player,
    learner: "Learner",
    seed: int,
    grade: Grading | None = None,
) -> list[Outcome]:
    """Base and tuned model get the same seed, so that chance favours neither."""
    asked = [problem.task for problem in problems if not is_raw(problem.task)]
    groups = iter(await play(host, player, asked, 1, seed))
    rollouts = [Rollout(p.task, ()) if is_raw(p.task) else next(groups)[0] for p in problems]
    golds = [Example(problem.gold) for problem in problems if problem.gold]
    losses = (-fmean(logprobs) for logprobs in learner.logprobs(golds, player.adapter))
    rollouts = await grade(rollouts, player.adapter) if grade else rollouts
    graded = [Example(rollout) for rollout in rollouts if _is_graded(rollout)]
    divergences = map(fmean, learner.reader.divergences(graded, player.adapter))
    return [
        Outcome(
            task=str(problem.task.id),
            environment=problem.task._environment or None,
            prompt=_last_asked(problem),
            gold=problem.answer,
            reply=rollout.text,
            truncated=rollout.truncated,
            score=rollout.reward.score if rollout.reward else None,
            loss=next(losses) if problem.gold else None,
            divergence=next(divergences) if _is_graded(rollout) else None,
            error=rollout.error,
        )
        for problem, rollout in zip(problems, rollouts, strict=True)
    ]


def _is_graded(rollout: Rollout) -> bool:
    return any(turn.grade for turn in rollout.turns)


def _last_asked(problem: Problem) -> str:
    messages = problem.opening.messages
    return str(([m for m in messages if m["role"] == "user"] or messages)[-1]["content"])
