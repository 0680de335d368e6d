"""The one training loop: take a step's groups, update, publish, record."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from burnish.algorithms.protocol import Algorithm
from burnish.runs.folder import METRICS_FILE, Record, RunFolder
from burnish.runs.heartbeat import Heartbeat
from burnish.training.feeds import Batch, Feed
from burnish.training.health import check_health
from burnish.training.progress import Say, step_line
from burnish.training.records import (
    environment_metrics,
    rollout_metrics,
    rollout_records,
    update_metrics,
)
from burnish.training.schedule import Schedule
from burnish.types import Rollout

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    from burnish.learner.learner import Learner

_PACE_STEPS, _MAX_WARNINGS = 20, 10


@dataclass
class Loop:
    algorithm: Algorithm
    feed: Feed
    learner: "Learner"
    schedule: Schedule
    run: RunFolder
    say: Say
    heartbeat: Heartbeat
    goes_on_after: "Callable[[int], Awaitable[bool]]"  # saves and evaluates, and may stop early
    history: list[Record]  # the metrics of the steps that are done
    needs_scores: bool = True
    _warned: set[str] = field(default_factory=set)

    async def train(self) -> None:
        self.feed.publish(self.learner.adapter)
        async with aclosing(self.feed.batches(len(self.history) + 1)) as stream:
            await self._learn_from(stream)

    async def _learn_from(self, stream: AsyncIterator[Batch]) -> None:
        schedule, learner = self.schedule, self.learner
        for step in range(len(self.history) + 1, schedule.steps + 1):
            await asyncio.sleep(0)  # a cancellation lands at an await, so never within an update
            self.heartbeat.enter("sampling")
            started = time.perf_counter()
            batch = await anext(stream)
            sampled = time.perf_counter()

            self.heartbeat.enter("update")
            examples = self.algorithm.examples(batch.groups)
            rate = schedule.learning_rate(step)
            update = partial(learner.update, examples, self.algorithm.loss, rate, step)
            gradient = await self.feed.during(update) if examples else None
            self.feed.publish(learner.adapter)

            self.heartbeat.enter("saving")
            groups = batch.groups + batch.replaced
            rollouts = [rollout for group in groups for rollout in group]
            metrics = update_metrics(gradient) | {"learning_rate": rate, "tasks": len(groups)}
            metrics |= environment_metrics(groups)
            if self.feed.samples:
                metrics |= rollout_metrics(groups, gradient, self.algorithm) | batch.metrics
                metrics["sample_seconds"] = sampled - started
                self.run.write_lines(
                    f"rollouts/step-{step}.jsonl", rollout_records(groups, examples)
                )
            errors = self._warn_of_trouble(rollouts)
            seconds = time.perf_counter() - started
            tokens = sum(len(rollout.turns[-1].ids) for rollout in rollouts if rollout.turns)
            if self.feed.overlaps:
                metrics["idle_seconds"] = metrics["sample_seconds"]
                metrics["accepted_per_second"] = sum(map(len, batch.groups)) / seconds
            line = {
                "step": step,
                "seconds": seconds,
                **metrics,
                "tokens_per_second": tokens / seconds,
            }
            self.history.append(line)
            self.run.append(METRICS_FILE, line)
            self.heartbeat.step = step

            self.heartbeat.enter("sampling")
            self._report(await self.feed.show(step, rollouts[0]))
            check_health(self.history, learner.has_moved, step == schedule.steps, errors)
            if not await self.goes_on_after(step):
                return

    def _warn_of_trouble(self, rollouts: list[Rollout]) -> list[str]:
        """Shows each kind of trouble once, and returns why episodes were not scored."""
        for rollout in rollouts:
            if rollout.cap:
                self._warn_once(rollout.cap, f"an episode was cut short by {rollout.cap}.")
            if rollout.started_over:
                self._warn_once(
                    "restart", "a worker was lost, and its other episodes started over."
                )
            if rollout.error:
                warning = f"an episode of {rollout.task.where} was not scored:\n{rollout.error}"
                self._warn_once(_kind_of(rollout.error), warning.rstrip())
            if rollout.ungraded:
                warning = f"an episode of {rollout.task.where} was left out. {rollout.ungraded}"
                self._warn_once("teacher", warning)
        wasted = (one for one in rollouts if self.needs_scores or not one.turns)
        return [rollout.error for rollout in wasted if rollout.error]

    def _warn_once(self, kind: str, warning: str) -> None:
        if kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            self.say(f"warning: {warning}")

    def _report(self, sample: str | None) -> None:
        pace = fmean(metrics["seconds"] for metrics in self.history[-_PACE_STEPS:])
        steps = self.schedule.steps
        self.say(step_line(self.history[-1], steps, pace * (steps - len(self.history)), sample))


def _kind_of(error: str) -> str:
    """The places that a traceback names, or else the first words."""
    return " ".join(re.findall(r'File ".*", line \d+', error) or error.split()[:3])
