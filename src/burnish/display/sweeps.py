"""A sweep's plan, progress and result, in words."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from burnish.display.text import table, write
from burnish.errors import shorten
from burnish.experiments.sweeps.status import JobStatus, SweepStatus
from burnish.invocation import command, from_here
from burnish.redaction import redact
from burnish.runs.reference import reference_to
from burnish.runs.submissions import LIVE
from burnish.training.progress import Say, clock

_MARKS_OF_PROGRESS = 4  # lines for each job before its end


def show_sweep(status: SweepStatus, flags: Sequence[str], stream: TextIO) -> None:
    """`flags` are repeated in the commands that it hints at."""
    write(redact("\n".join(_lines(status, flags))), stream)


class Narrator:
    """Says a line when a job starts, has come some way, or ends."""

    def __init__(self, say: Say, before: SweepStatus) -> None:
        self._say = say
        self._told = {job.name: _stage(job) for job in before.jobs if job.state != "running"}

    def tell(self, status: SweepStatus) -> None:
        width = len(str(len(status.jobs)))
        for job in status.jobs:
            earlier, self._told[job.name] = self._told.get(job.name), _stage(job)
            is_news = job.state not in ("planned", "queued") or job.waiting or job.note
            if earlier != _stage(job) and is_news:
                self._say(f"[{job.number:>{width}}/{len(status.jobs)}] {job.name}: {_news(job)}")


def _stage(job: JobStatus) -> tuple[object, ...]:
    mark = min(_MARKS_OF_PROGRESS * job.step // (job.steps or 1), _MARKS_OF_PROGRESS - 1)
    return job.state, mark if job.state == "running" else 0, bool(job.waiting), bool(job.note)


def _news(job: JobStatus) -> str:
    if job.note:
        return f"{job.state}. {job.note}"
    if job.state == "running":
        return f"step {job.step}/{job.steps}" if job.step else "started"
    if job.state == "done":
        return ", ".join(filter(None, [f"done in {clock(job.seconds)}", _result(job)]))
    return ". ".join(filter(None, [job.state, _result(job)]))


def _lines(status: SweepStatus, flags: Sequence[str]) -> Iterator[str]:
    if not status.jobs:
        yield f"The sweep {status.name} was cancelled during its checks. No job was started."
        return
    picked = [job for job in status.jobs if job.picked]
    seeds = len(status.jobs) // len(status.arms)
    some = f", {len(picked):,} picked" if len(picked) < len(status.jobs) else ""
    yield (
        f"\nSweep {status.name}: {len(status.arms):,} arm(s) x {seeds:,} seed(s) = "
        f"{len(status.jobs):,} job(s){some}, {status.concurrency} at a time\n"
    )
    if status.state == "planned":
        yield from table(("arm", "sets"), [_arm_row(*arm) for arm in status.arms.items()])
        yield ""
    yield from _asks(status)
    rows = [
        (str(job.number), job.id, job.name, job.state, _steps(job), _time(job), _result(job))
        for job in picked
    ]
    header = ("job", "id", "name", "state", "step", "time", "result")
    columns = len(header) if any(row[-1] or row[-2] for row in rows) else -2
    yield from table(header[:columns], [row[:columns] for row in rows])
    yield ""
    yield from (f"warning: {warning}" for warning in status.warnings)
    counts = Counter(job.state for job in picked)
    yield ", ".join(f"{count:,} {state}" for state, count in counts.items()) + "."
    if status.error:
        yield status.error
    if failed := next((job for job in picked if job.state == "failed" and job.error), None):
        yield f"{failed.name}: {failed.error}"
    yield from _hints(status, flags, failed)


def _asks(status: SweepStatus) -> Iterator[str]:
    arms: dict[tuple[str, ...], list[str]] = {}
    for arm, lines in status.asks.items():
        arms.setdefault(tuple(lines), []).append(arm)
    for asked, names in arms.items():
        which = "" if len(names) == len(status.arms) else f" of {shorten(', '.join(names))}"
        yield from (f"Each job{which}:", *asked, "")


def _arm_row(name: str, overrides: dict[str, object]) -> tuple[str, str]:
    settings = (
        f"{key} = {shorten(json.dumps(value, ensure_ascii=False), 60)}"
        for key, value in overrides.items()
    )
    return name, ", ".join(settings) or "nothing"


def _steps(job: JobStatus) -> str:
    return f"{job.step}/{job.steps}" if job.steps else ""


def _time(job: JobStatus) -> str:
    return clock(job.seconds) if job.seconds else ""


def _result(job: JobStatus) -> str:
    if job.error:
        return shorten(job.error.partition("\n")[0], 70)
    if job.note or job.waiting:
        return shorten(job.note or job.waiting, 70)
    if job.score is None or job.difference is None:
        return job.verdict or ""
    return f"score {job.score:.3f} ({job.difference:+.3f}), {job.verdict}"


def _hints(status: SweepStatus, flags: Sequence[str], failed: JobStatus | None) -> Iterator[str]:
    hints, file = {}, from_here(status.file)
    if failed and status.server:
        hints["Its log"] = command("runs", "log", failed.name)
    elif failed and failed.path.exists():
        hints["Its log"] = command("runs", "log", reference_to(failed.path))
    if status.state in LIVE:
        hints["Follow it"] = command("sweep", file, *flags, "--launch")
        hints["Stop it"] = command("sweep", file, "--cancel")
    elif status.state != "done":
        is_new = all(job.state == "planned" for job in status.jobs if job.picked)
        hints["Start it" if is_new else "Run what is left"] = command(
            "sweep", file, *flags, "--launch"
        )
    if len({job.arm for job in status.jobs if job.state == "done"}) > 1:
        hints["Compare the arms"] = command("compare", file)
    yield from (f"{label}: {hint}" for label, hint in hints.items())
