"""How a run's status is put into words, on every page alike."""

from datetime import UTC, datetime

from burnish.experiments.reports.document import Tone
from burnish.experiments.reports.of_run import ALGORITHMS
from burnish.experiments.reports.parts import duration, verdict_badge
from burnish.runs.status import RunStatus
from burnish.runs.submissions import LIVE
from burnish.training.progress import size

__all__ = ["activity", "ago", "algorithm", "duration", "is_going", "size", "tone", "verdict_badge"]

_TONES: dict[str, Tone] = {"running": "good", "failed": "bad", "cancelled": "warning"}
_PHASES = {"loading": "loading the model", "update": "updating", "evaluation": "evaluating"}


def is_going(run: RunStatus) -> bool:
    return run.state in LIVE


def tone(state: str) -> Tone:
    return _TONES.get(state, "neutral")


def algorithm(run: RunStatus) -> str:
    return ALGORITHMS.get(run.algorithm or "", run.algorithm or "")


def activity(run: RunStatus) -> str:
    """In one line: why it waits, what it is doing, or why it failed."""
    if run.state == "failed":
        return (run.error or "").partition("\n")[0]
    return run.waiting or _PHASES.get(run.phase or "", run.phase or "")


def in_utc(moment: str | None) -> datetime | None:
    """A run has the time zone of its making, so the texts do not sort."""
    try:
        return datetime.fromisoformat(moment or "").astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def ago(moment: str | None) -> str:
    """From a week on, the date."""
    if not (then := in_utc(moment)):
        return ""
    minutes = int((datetime.now(UTC) - then).total_seconds() // 60)
    if not -1 <= minutes < 7 * 24 * 60:
        return f"{then:%Y-%m-%d}"
    for unit, length in (("d", 24 * 60), ("h", 60), ("min", 1)):
        if minutes >= length:
            return f"{minutes // length} {unit} ago"
    return "just now"
