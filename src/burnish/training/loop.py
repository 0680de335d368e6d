"""The one training loop: take a step's groups, update, publish, record."""

import asyncio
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

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    from burnish.learner.learner import Learner

METRICS_FILE = "metrics.jsonl"
_PACE_STEPS = 20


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
            errors = [rollout.error for rollout in rollouts if rollout.error]
            if errors:
                self._warn_once("an episode was not scored:", f"\n{errors[-1].rstrip()}")
            if any(rollout.reward and rollout.reward.per_turn is not None for rollout in rollouts):
                self._warn_once("this version trains on Reward.score, and not on per_turn.")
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

    def _warn_once(self, warning: str, detail: str = "") -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.progress.note(f"warning: {warning}{detail}")

    def _report(self, sample: str | None) -> StepReport:
        pace = fmean(metrics["seconds"] for metrics in self.history[-_PACE_STEPS:])
        steps = self.schedule.steps
        return StepReport(self.history[-1], steps, pace * (steps - len(self.history)), sample)
