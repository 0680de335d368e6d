"""The run at a glance: its reward by step, and the share of replies that match."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, ValidationError

from burnish.dashboard.rollouts.episodes import StepFile
from burnish.dashboard.rollouts.filters import Filters
from burnish.dashboard.rollouts.search import Findings
from burnish.experiments.reports.drawing import Axis
from burnish.experiments.reports.history import is_number
from burnish.experiments.reports.text import number
from burnish.runs.folder import METRICS_FILE

_MOST_BARS = 80


@dataclass(frozen=True)
class Bar:
    """A stretch of steps. Places are in per cent."""

    first: int
    last: int
    x: float
    width: float
    is_covered: bool
    reward: float | None
    counts: tuple[int, int] | None  # matches and episodes, once all its steps are searched

    @property
    def share(self) -> float:
        return self.counts[0] / max(self.counts[1], 1) if self.counts else 0

    @property
    def label(self) -> str:
        steps = f"Steps {self.first:,} to {self.last:,}"
        facts = [steps if self.last > self.first else f"Step {self.first:,}"]
        if self.reward is not None:
            facts.append(f"reward {number(self.reward)}")
        if self.counts:
            facts.append(f"{self.counts[0]:,} of {self.counts[1]:,} replies match")
        return ", ".join(facts)


@dataclass(frozen=True)
class Strip:
    bars: list[Bar]
    steps: list[tuple[float, str]]  # ticks
    reward: Axis | None
    share: Axis | None

    @property
    def dots(self) -> list[tuple[float, float]]:
        known = [(bar, bar.reward) for bar in self.bars if bar.reward is not None]
        axis = self.reward or Axis(0, 1, ())
        return [(bar.x + bar.width / 2, 100 - axis.place(reward)) for bar, reward in known]


def strip_of(run: Path, files: Sequence[StepFile], filters: Filters, found: Findings) -> Strip:
    rewards, span = _rewards(run), files[-1].step - files[0].step + 1
    size = math.ceil(span / _MOST_BARS)
    across = Axis(files[0].step - 0.5, files[-1].step + 0.5, ())
    stretches: dict[int, list[int]] = {}
    for file in files:
        stretches.setdefault((file.step - 1) // size, []).append(file.step)

    def bar(steps: list[int]) -> Bar:
        own = [rewards[step] for step in steps if step in rewards]
        tallies = [found.known[step] for step in steps if step in found.known]
        counts = sum(one.matches for one in tallies), sum(one.episodes for one in tallies)
        left, right = across.place(steps[0] - 0.5), across.place(steps[-1] + 0.5)
        return Bar(
            first=steps[0],
            last=steps[-1],
            x=left,
            width=round(right - left, 1),
            is_covered=any(map(filters.covers, steps)),
            reward=fmean(own) if own else None,
            counts=counts if filters.picks_episodes and len(tallies) == len(steps) else None,
        )

    bars = [bar(steps) for steps in stretches.values()]
    means = [one.reward for one in bars if one.reward is not None]
    most = max(one.share for one in bars)
    ticks = {files[0].step, *Axis.of_steps(files[-1].step).ticks}
    return Strip(
        bars,
        [(across.place(tick), f"{tick:,.0f}") for tick in sorted(ticks) if tick > across.low],
        Axis.of_values(min(means), max(means)) if means else None,
        Axis.of_values(0, 100 * most or 100) if filters.picks_episodes else None,
    )


class _Line(BaseModel):
    step: int
    reward: float | None = None


def _rewards(run: Path) -> dict[int, float]:
    """`read_history` would take the whole time that a page has, for a long run."""
    rewards = {}
    with suppress(OSError), (run / METRICS_FILE).open("rb") as file:
        for text in file:
            try:
                line = _Line.model_validate_json(text)
            except ValidationError:
                continue
            if line.reward is not None and is_number(line.reward):
                rewards[line.step] = line.reward
    return rewards
