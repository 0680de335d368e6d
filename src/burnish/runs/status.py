"""What a run's folder says of it now. A recorded state counts only while the run is going."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from burnish.errors import BurnishError, InputError
from burnish.runs.attempts import LOST, restored_error, seconds_spent
from burnish.runs.folder import METRICS_FILE, VERDICT_FILE, Record, RunFolder
from burnish.runs.heartbeat import last_beat
from burnish.runs.submissions import LIVE, News, open_submission, stored_news

State = Literal["queued", "running", "done", "failed", "cancelled"]

_TAIL_BYTES = 2**16


class RunStatus(BaseModel):
    """A run at one moment. What is not known, or does not apply, is None."""

    name: str
    path: Path
    state: State
    step: int = 0
    steps: int | None = None
    phase: str | None = None
    attempts: int = 0
    pid: int | None = None
    algorithm: str | None = None
    model: str | None = None
    created: str | None = None
    seconds: float = 0.0
    cost: float | None = None
    metrics: dict[str, Any] | None = None
    hardware: dict[str, Any] | None = None
    usage: dict[str, Any] | None = None
    verdict: str | None = None
    difference: float | None = None
    links: dict[str, str] = {}
    error: str | None = None
    launcher: str | None = None
    job: str | None = None  # the platform's id for its last job
    waiting: str | None = None  # why that job is queued
    note: str | None = None  # why all this may be out of date
    owner: str | None = None  # on a team server
    server: str | None = None  # its address


def status_of(run: RunFolder, news: News | None = None) -> RunStatus:
    """`news` is fresher than what the folder may have been able to store."""
    manifest = run.manifest()
    try:
        return _status(run, manifest, news)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            "The run's records are damaged.",
            where=str(run.path),
            mend="Restore them, or start again under another --name.",
        ) from None


def unreadable_status(run: RunFolder, error: InputError) -> RunStatus:
    """For a list, which one damaged run must not keep from being shown."""
    return RunStatus(name=run.name, path=run.path.absolute(), state="failed", error=str(error))


def state_of(run: RunFolder) -> tuple[State, BurnishError | None, list[Record]]:
    """With the reason for a failure, and the events that it was read from."""
    # A run may start or end meanwhile, so it is lost only if unclaimed before and after.
    claimed, events = run.is_claimed(), run.events()
    last = _last(events, "state")
    state = last.get("state", "queued")
    if state in LIVE:
        if submission := open_submission(run, events):
            is_requeued = stored_news(run, submission.token).state == "queued"
            return "queued" if is_requeued and not run.has_worker() else state, None, events
        if not (claimed or run.is_claimed()):
            return "failed", LOST, events
        return "running" if state == "running" and run.has_worker() else "queued", None, events
    return state, restored_error(last["error"]) if last.get("error") else None, events


def _status(run: RunFolder, manifest: Record, news: News | None) -> RunStatus:
    state, error, events = state_of(run)
    config, attempts = manifest["config"], _last(events, "attempt").get("attempt", 0)
    started, metrics = _last(events, "hardware"), _last_line(run.path / METRICS_FILE)
    unreceipted = _last(events, "outcome").get("attempt") != attempts
    beat = last_beat(run, attempts) if unreceipted else {}
    seconds = seconds_spent(events) + beat.get("seconds", 0)
    verdict = (run.read(VERDICT_FILE) if state == "done" else None) or {}
    price = config["compute"]["price_per_hour"]
    links = run.read("links.json") or {}
    submitted = _last(events, "launcher")
    if "token" in submitted:
        news = news or stored_news(run, submitted["token"])
    return RunStatus(
        name=run.name,
        path=run.path.absolute(),
        state=state,
        step=metrics["step"] if metrics else 0,
        steps=manifest["steps"],
        phase=beat.get("phase") if state == "running" else None,
        attempts=attempts,
        pid=started.get("pid") if state == "running" and not news else None,
        algorithm=config["algorithm"],
        model=config["model"],
        created=manifest["created"],
        seconds=seconds,
        cost=price and price * seconds / 3600,
        metrics=metrics,
        hardware=started.get("hardware"),
        usage=_last_line(run.path / "usage.jsonl"),
        verdict=verdict.get("verdict"),
        difference=verdict.get("difference"),
        links={name: url for name, url in links.items() if url.startswith("https://")},
        error=str(error) if error else None,
        launcher=submitted.get("launcher"),
        job=news.job if news else None,
        waiting=_why_it_waits(news) if news and state == "queued" else None,
        note=_doubt(news) if news and state in LIVE else None,
    )


def _why_it_waits(news: News) -> str | None:
    if not (news.job or news.problem):
        return "the platform has not shown the job yet"
    return news.detail or None if news.state == "queued" else None


def _doubt(news: News) -> str | None:
    if not news.problem:
        return None
    is_over = news.state in ("ended", "cancelled")
    since = f", and its job is over ({news.detail or news.state})" if is_over else ""
    return f"This is the last state that is known{since}. {news.problem}"


def _last(events: list[Record], key: str) -> Record:
    return next((event for event in reversed(events) if key in event), {})


def _last_line(path: Path) -> Record | None:
    """The last whole record, without reading a long file."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        for line in reversed(file.read().split(b"\n")[:-1]):
            with suppress(ValueError, TypeError):
                return dict(json.loads(line))
    return None
