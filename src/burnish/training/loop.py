"""The one training loop: take a step's groups, update, publish, record."""

import asyncio
import re
import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from burnish.algorithms.protocol import Algorithm
from burnish.runs.folder import Record, RunFolder
from burnish.training.feeds import Feed
from burnish.training.health import check_health
from burnish.training.progress import Progress, StepReport
from burnish.training.records import rollout_metrics, rollout_records, update_metrics
from burnish.training.schedule import Schedule
from burnish.types import Rollout

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    from burnish.learner.learner import Learner

METRICS_FILE = "metrics.jsonl"
_PACE_STEPS, _MAX_WARNINGS = 20, 10


@dataclass
class Loop:
    algorithm: Algorithm
    feed: Feed
    learner: "Learner"
    schedule: Schedule
    run: RunFolder
    progress: Progress
    after_step: "Callable[[int], Awaitable[None]]"
    history: list[Record]  # the metrics of the steps that are done
    _warned: set[str] = field(default_factory=set)

    async def train(self) -> None:
        schedule, learner = self.schedule, self.learner
        first = len(self.history) + 1
        self.feed.publish(learner.adapter)
        stream = self.feed.groups(first)
        for step in range(first, schedule.steps + 1):
            await asyncio.sleep(0)  # a cancellation lands at an await, so never within an update
            started = time.perf_counter()
            groups = [await anext(stream) for _ in schedule.indices(step)]
            sampled = time.perf_counter()

            examples = self.algorithm.examples(groups)
            rate = schedule.learning_rate(step)
            gradient = (
                learner.update(examples, self.algorithm.loss, rate, step) if examples else None
            )
            self.feed.publish(learner.adapter)

            rollouts = [rollout for group in groups for rollout in group]
            metrics = update_metrics(gradient) | {"learning_rate": rate, "tasks": len(groups)}
            if self.feed.samples:
                metrics |= rollout_metrics(groups, gradient) | {"sample_seconds": sampled - started}
                self.run.write_lines(
                    f"rollouts/step-{step}.jsonl", rollout_records(groups, examples)
                )
            errors = self._warn_of_trouble(rollouts)
            seconds = time.perf_counter() - started
            tokens = sum(len(rollout.turns[-1].ids) for rollout in rollouts if rollout.turns)
            line = {
                "step": step,
                "seconds": seconds,
                **metrics,
                "tokens_per_second": tokens / seconds,
            }
            self.run.append(METRICS_FILE, line)
            self.history.append(line)

            self.progress.step(self._report(await self.feed.show(step, rollouts[0])))
            check_health(self.history, learner.adapter, step == schedule.steps, errors)
            await self.after_step(step)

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
        return [rollout.error for rollout in rollouts if rollout.error]

    def _warn_once(self, kind: str, warning: str) -> None:
        if kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            self.progress.note(f"warning: {warning}")

    def _report(self, sample: str | None) -> StepReport:
        pace = fmean(metrics["seconds"] for metrics in self.history[-_PACE_STEPS:])
        steps = self.schedule.steps
        return StepReport(self.history[-1], steps, pace * (steps - len(self.history)), sample)


def _kind_of(error: str) -> str:
    """The places that a traceback names, or else the first words."""
    return " ".join(re.findall(r'File ".*", line \d+', error) or error.split()[:3])
