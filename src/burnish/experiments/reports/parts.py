"""What a run's report and a comparison's have in common."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from burnish.experiments.comparison.result import Flip
from burnish.experiments.comparison.scores import DISTANCES
from burnish.experiments.reports.curves import Curve, Group, curves_of
from burnish.experiments.reports.document import (
    Badge,
    Cell,
    Charts,
    Code,
    Figure,
    Key,
    Notes,
    Pair,
    Replies,
    Tone,
    Whisker,
)
from burnish.experiments.reports.history import History
from burnish.experiments.reports.text import MISSING, as_name, clipped, number, span
from burnish.redaction import redact
from burnish.statistics import Interval
from burnish.training.verdict import BeforeAndAfter

MAX_ARMS = 12  # with a line of their own: look.css has as many styles
MAX_CHARTS, MAX_MEASURES, MAX_NOTES, MAX_SETTINGS, MAX_FLIPS = 24, 24, 50, 400, 10
VALUE_LIMIT = 400

_GROUPS: dict[Group, str] = {
    "learning": "",
    "metrics": "Named metrics",
    "diagnostics": "Diagnostics",
}
_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}


def charts(arms: Mapping[str, Iterable[History]]) -> Iterator[Charts]:
    """The histories of arms that are not shown are never asked for."""
    shown = {name: list(arms[name]) for name in list(arms)[:MAX_ARMS]}
    curves = curves_of(shown)
    for group, title in _GROUPS.items():
        own = [curve for curve in curves if curve.subject.group == group]
        notes = list(_how_to_read(own)) if group == "learning" else []
        notes += [only_the_first(MAX_CHARTS, own, "curves"), only_the_first(MAX_ARMS, arms, "arms")]
        drawn = {line.place for curve in own[:MAX_CHARTS] for line in curve.lines}
        legend = [Key(as_name(name), place) for place, name in enumerate(shown) if place in drawn]
        note = " ".join(filter(None, notes))
        yield Charts(title, own[:MAX_CHARTS], legend if len(arms) > 1 else [], note)


def _how_to_read(curves: Sequence[Curve]) -> Iterator[str]:
    lines = [line for curve in curves for line in curve.lines]
    if any(line.band for line in lines):
        yield "A line is the mean over an arm's seeds, and its band runs from lowest to highest."
    elif any(line.trace for line in lines):
        yield "A strong line is a moving mean of the faint one, which follows single steps."
    held_out = (line for curve in curves if curve.subject.is_held_out for line in curve.lines)
    if any(len(line.series.steps) == 2 for line in held_out):
        yield "Held-out figures were measured only at the dots."


def only_the_first(limit: int, things: Iterable[Any], noun: str) -> str:
    """Empty if nothing is left out."""
    count = len(list(things))
    return f"Only the first {limit} of {count:,} {noun} are shown." if count > limit else ""


def notes(title: str, items: Iterable[str | None], tone: Tone = "neutral") -> Notes:
    found = list(dict.fromkeys(filter(None, items)))
    shown = [*map(clipped, found[:MAX_NOTES]), only_the_first(MAX_NOTES, found, "notes")]
    return Notes(title, list(filter(None, shown)), tone)


def verdict_badge(verdict: str) -> Badge:
    return Badge(verdict, _TONES.get(verdict, "neutral"))


def finding_badge(measure: str, finding: str) -> Badge:
    """Nothing says whether more of a named metric is good, so that gets no such colour."""
    if finding not in ("higher", "lower"):
        return Badge(finding, "neutral")
    if measure not in ("score", *DISTANCES) and not measure.startswith("score in "):
        return Badge(finding, "notable")
    is_better = (finding == "lower") == (measure in DISTANCES)
    return Badge(finding, "good" if is_better else "bad")


def reach_of(differences: Iterable[tuple[float, Interval | None]]) -> float:
    sizes = (abs(one) for value, interval in differences for one in (value, *(interval or ())))
    return max(sizes, default=0)


def change_cells(
    by: float | None, interval: Interval | None, reach: float, badge: Badge
) -> list[Cell]:
    """A difference, its interval and their picture."""
    return [
        Figure(number(by, signed=True), strong=badge.tone != "neutral"),
        Figure(span(interval, signed=True)),
        "" if by is None else Whisker(by, interval, reach, badge.tone),
    ]


def pair(example: BeforeAndAfter | Flip) -> Pair:
    if isinstance(example, Flip):
        replies = example.before, example.after
        scores: tuple[float | None, float | None] = example.before_score, example.after_score
    else:
        replies, scores = (example.base, example.tuned), (example.base_score, example.tuned_score)
    name = f"{example.task} of {example.environment}" if example.environment else example.task
    before, after = map(clipped, replies)
    gold = example.gold and clipped(example.gold)
    return Pair(as_name(name), clipped(example.prompt), gold, (before, after), scores)


def flipped(title: str, sides: tuple[str, str], flips: Sequence[Flip], count: int) -> Replies:
    note = "Tasks whose score moved by half its scale or more."
    if count > MAX_FLIPS:
        note += f" The {MAX_FLIPS} that moved most are shown."
    return Replies(title, sides, list(map(pair, flips[:MAX_FLIPS])), note, folded=True)


def setting(value: Any) -> Code:
    """Nearly as a config would have it, so that "1" and 1 look different."""
    text = json.dumps(redact(value), ensure_ascii=False, default=str)
    return Code("unset" if value is None else clipped(text, VALUE_LIMIT))


def duration(seconds: float | None) -> Figure:
    if seconds is None or not math.isfinite(seconds):
        return Figure(MISSING)
    if seconds < 59.95:
        return Figure(f"{seconds:.1f} s")
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return Figure(f"{minutes} min {rest} s")
    return Figure(f"{minutes // 60:,} h {minutes % 60} min")
