"""How a run tells people what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from burnish.errors import shorten
from burnish.runs.folder import Record, RunFolder


@dataclass(frozen=True)
class StepReport:
    metrics: Record
    steps: int
    seconds_left: float
    sample: str | None

    def line(self, sample_width: int = 60) -> str:
        metrics = self.metrics
        parts = [f"step {metrics['step']:>{len(str(self.steps))}}/{self.steps}", *self.figures()]
        if self.sample is not None and sample_width:
            parts.append(f"reply: {shorten(self.sample, sample_width)}")
        return "  ".join(parts)

    def figures(self) -> list[str]:
        metrics = self.metrics
        lead = "reward" if "reward" in metrics else "loss"
        parts = [
            f"{lead} " + ("none" if metrics[lead] is None else f"{metrics[lead]:.3f}"),
            f"{metrics['tokens_per_second']:,.0f} tokens/s",
            f"{clock(self.seconds_left)} left",
        ]
        if metrics.get("unscored"):
            parts.append(f"{metrics['unscored']} unscored")
        if metrics["skipped"]:
            parts.append(f"no update ({metrics['skipped']})")
        return parts


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def step(self, report: StepReport) -> None: ...


@dataclass(frozen=True)
class Lines:
    """Progress as plain lines."""

    write: Callable[[str], None]

    def note(self, text: str) -> None:
        self.write(text)

    def step(self, report: StepReport) -> None:
        self.write(report.line())


@dataclass(frozen=True)
class Logged:
    """Progress that also goes to the run's log."""

    shown: Progress
    run: RunFolder

    def note(self, text: str) -> None:
        self.run.log(text)
        self.shown.note(text)

    def step(self, report: StepReport) -> None:
        self.run.log(report.line())
        self.shown.step(report)
