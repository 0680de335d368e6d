"""How a run tells people what it is doing: in lines, which its log keeps."""

import re
from collections.abc import Callable, Iterator

from burnish.errors import shorten
from burnish.runs.folder import Record

Say = Callable[[str], None]

STEP_LINE = re.compile(
    r"step +(?P<step>\d+)/(?P<steps>[1-9]\d*)  (?P<figures>.*?)(  (?P<reply>reply: .*))?"
)
_SAMPLE_WIDTH = 60


def step_line(metrics: Record, steps: int, seconds_left: float, sample: str | None) -> str:
    parts = [f"step {metrics['step']:>{len(str(steps))}}/{steps}", *figures(metrics)]
    parts += [f"{metrics['tokens_per_second']:,.0f} tokens/s", f"{clock(seconds_left)} left"]
    if metrics["skipped"]:
        parts.append(f"no update ({metrics['skipped']})")
    if sample is not None:
        parts.append(f"reply: {shorten(sample, _SAMPLE_WIDTH)}")
    return "  ".join(parts)


def figures(metrics: Record) -> Iterator[str]:
    def number(name: str, form: str) -> str:
        return "none" if metrics[name] is None else format(metrics[name], form)

    if "reward" not in metrics:
        yield f"loss {number('loss', '.3f')}"
        return
    if "divergence" in metrics:
        yield f"divergence {number('divergence', '.3f')}"
    if metrics["reward"] is not None or metrics["unscored"]:
        yield f"reward {number('reward', '.3f')}"
    if metrics["episodes"] > metrics["tasks"]:
        yield f"flat groups {metrics['flat_groups'] / metrics['tasks']:.0%}"
    if "kl" in metrics:
        yield f"kl {number('kl', '.4f')}"
    yield f"length {metrics['reply_tokens']:.0f}"
    for label, count in (("cut off", "truncated"), ("discarded",) * 2, ("unscored",) * 2):
        yield f"{label} {metrics[count] / metrics['episodes']:.0%}"
    yield f"entropy {number('entropy', '.2f')}"
    if "policy_lag" in metrics:
        yield f"lag {number('policy_lag', '.1f')}"
        yield f"idle {metrics['idle_seconds'] / metrics['seconds']:.0%}"
        yield f"stale {metrics['stale_drops']}"
    yield f"mismatch {number('logprob_mismatch', '.0e')}"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):,.1f} MB"
