"""Where things go in a chart, in per cent of its width and height, so that it fits any screen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from burnish.experiments.reports.curves import Curve, Line
from burnish.experiments.reports.document import Whisker
from burnish.experiments.reports.history import Numbers
from burnish.experiments.reports.text import number

_TICKS, _MAX_DOTS = 4, 12


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]

    @classmethod
    def of_steps(cls, last: float) -> Self:
        gap = max(_round_gap(max(last, 1) / _TICKS), 1)
        return cls(0, max(last, 1), [gap * count for count in range(int(last / gap) + 1)])

    @classmethod
    def of_values(cls, low: float, high: float) -> Self:
        """It ends on ticks, and starts at zero if that is near."""
        if high - low <= max(1e-6 * abs(high), 1e-100):
            low, high = sorted((0, 2 * high)) if abs(high) > 1e-100 else (0, 1)
            high = min(high, 1) if 0 < high <= 2 else high  # most likely a share
        low = 0 if 0 < low < high / 3 else low
        gap = _round_gap((high - low) / _TICKS)
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        return cls(first * gap, last * gap, [gap * count for count in range(first, last + 1)])

    def place(self, value: float) -> float:
        return round(100 * float(value - self.low) / (self.high - self.low), 1)

    def places(self, values: Numbers) -> Numbers:
        return np.round(100 * (values - self.low) / (self.high - self.low), 1)

    def labels(self) -> list[tuple[float, str]]:
        return [(self.place(tick), _label(tick)) for tick in self.ticks]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    band: tuple[float, float] | None
    label: str


@dataclass(frozen=True)
class Stroke:
    """One line. Its shapes are SVG's lists of points, and empty where it has none."""

    name: str
    style: int
    line: str
    band: str
    trace: str
    dots: Sequence[Dot]


@dataclass(frozen=True)
class Chart:
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    strokes: Sequence[Stroke]
    description: str  # for those who cannot see it


def chart(curve: Curve, beside: Sequence[Curve]) -> Chart:
    alike = (one for one in beside if one.subject.scale == curve.subject.scale)
    shown = np.concatenate([part for one in alike for line in one.lines for part in _values(line)])
    x = Axis.of_steps(curve.last_step)
    y = Axis.of_values(float(shown.min()), float(shown.max()))
    return Chart(
        x.labels(),
        [(round(100 - place, 1), label) for place, label in y.labels()],
        [_stroke(line, x, y) for line in curve.lines],
        f"{curve.subject.title}, by step. " + " ".join(map(_in_words, curve.lines)),
    )


def columns(curves: Sequence[Curve]) -> int:
    """How many stand side by side on a wide screen. Those of one line can be small."""
    if all(one.subject.group == "diagnostics" and len(one.lines) == 1 for one in curves):
        return 4
    return 2 if len(curves) in (1, 2, 4) else 3


def readings(line: Line) -> str:
    """Each point's step and value, for a script that shows them under the pointer."""
    pairs = zip(line.series.steps.tolist(), line.series.values.tolist(), strict=True)
    return " ".join(f"{step:.0f}:{value:.4g}" for step, value in pairs)


def whisker(cell: Whisker) -> tuple[float, float, float]:
    """The places of its low end, its value and its high end. Zero is in the middle."""
    axis = Axis(-(cell.reach or 1), cell.reach or 1, ())
    low, high = cell.interval or (cell.value, cell.value)
    return axis.place(low), axis.place(cell.value), axis.place(high)


def _values(line: Line) -> list[Numbers]:
    return [line.series.values, *(line.band or ()), *([line.trace.values] if line.trace else [])]


def _stroke(line: Line, x: Axis, y: Axis) -> Stroke:
    def down(value: float) -> float:
        return round(100 - y.place(value), 1)

    def points(steps: Numbers, values: Numbers) -> str:
        pairs = zip(x.places(steps).tolist(), (100 - y.places(values)).tolist(), strict=True)
        return " ".join(f"{across:g},{height:g}" for across, height in pairs)

    def dot(index: int) -> Dot:
        label = f"{line.name}, step {steps[index]:,.0f}: {number(values[index])}"
        if not line.band:
            return Dot(x.place(steps[index]), down(values[index]), None, label)
        low, high = (edge[index] for edge in line.band)
        label += f" (seeds from {number(low)} to {number(high)})"
        return Dot(x.place(steps[index]), down(values[index]), (down(low), down(high)), label)

    steps, values, band = line.series.steps, line.series.values, ""
    if line.band:
        band = f"{points(steps, line.band[0])} {points(steps[::-1], line.band[1][::-1])}"
    trace = points(line.trace.steps, line.trace.values) if line.trace else ""
    dots = [dot(index) for index in range(len(steps))] if len(steps) <= _MAX_DOTS else []
    return Stroke(line.name, line.place, points(steps, values), band, trace, dots)


def _in_words(line: Line) -> str:
    steps, values = line.series.steps, line.series.values
    ends = dict.fromkeys(f"{number(values[end])} at step {steps[end]:,.0f}" for end in (0, -1))
    return f"{line.name}: {', '.join(ends)}."


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    factors = (1, 2, 5, 10) if 1 <= power < 10 else (1, 2, 2.5, 5, 10)  # steps are whole
    return next(factor * power for factor in factors if factor * power >= least * (1 - 1e-9))


def _label(tick: float) -> str:
    size = abs(tick)
    if size and not 1e-3 <= size < 1e9:
        digits, _, power = f"{tick:.6e}".partition("e")
        text = f"{float(digits):g}e{int(power)}"
    elif size >= 1e4:
        text = f"{tick / 1e6:.8g}M" if size >= 1e6 else f"{tick / 1e3:.8g}k"
    else:
        text = f"{tick:,.8g}"
    return text.replace("-", "\N{MINUS SIGN}")
