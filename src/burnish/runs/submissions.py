"""A run's hand-over to a platform, such as SLURM. It is open until the run's end is recorded."""

import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass

from burnish.config.launcher import LauncherConfig
from burnish.errors import InputError
from burnish.runs.folder import Record, RunFolder
from burnish.runs.locks import Lock

JOB_FILE, JOB_LOCK = "job.json", ".job-lock"  # only commands write these, and never the job
SUBMITTING = ".submitting"  # touched for as long as a command is calling the platform
LIVE = ("queued", "running")  # of a job, a run or a sweep


@dataclass(frozen=True)
class Submission:
    """All of it is in the `submitted` event, which is written before the platform is called."""

    run: RunFolder
    token: str  # has the run's id, names the job, and is never used again
    settings: LauncherConfig
    place: Record  # which cluster or account it went to, in its platform's own terms
    time: str

    @classmethod
    def of(cls, run: RunFolder, event: Record) -> "Submission":
        try:
            settings = LauncherConfig.model_validate(event["settings"])
            return cls(run, event["token"], settings, event["place"], event["time"])
        except (KeyError, ValueError):
            raise InputError(
                "The record of the run's job is damaged, or a newer Burnish wrote it.",
                where=str(run.path),
                mend="Restore events.jsonl, or upgrade Burnish.",
            ) from None


@dataclass(frozen=True)
class News:
    """The last that a command heard of a submission's job."""

    token: str
    job: str | None = None  # the platform's id, once the job is known to exist
    state: str | None = None
    detail: str = ""
    problem: str | None = None  # why the rest may be out of date

    def store(self, run: RunFolder) -> None:
        run.write(JOB_FILE, asdict(self))


def stored_news(run: RunFolder, token: str) -> News:
    """The file only spares a search by the token, so one that is lost or damaged does no harm."""
    with suppress(InputError, TypeError):
        if (news := News(**run.read(JOB_FILE))).token == token:
            return news
    return News(token)


def store_intent(run: RunFolder, settings: LauncherConfig, place: Record | None) -> None:
    """With the run's claim. A run that stays on this machine has no `place`."""
    if place is None:
        return run.submit(settings.kind)
    token = f"burnish-{run.manifest()['id']}-{secrets.token_hex(4)}"
    asked = settings.model_dump(mode="json", exclude_defaults=True)
    return run.submit(settings.kind, token=token, settings=asked, place=place)


def open_submission(run: RunFolder, events: list[Record] | None = None) -> Submission | None:
    for event in reversed(run.events() if events is None else events):
        if event.get("event") in ("submitted", "ended"):
            return Submission.of(run, event) if "token" in event else None
    return None


def is_going(run: RunFolder) -> bool:
    """By its folder alone. A job that waits in a queue, or works on a copy, holds no lock here."""
    return run.is_claimed() or open_submission(run) is not None


def claim_if_idle(run: RunFolder) -> Lock | None:
    """The right to launch, change or delete a run that no platform has."""
    if (claim := run.claim()) and open_submission(run):
        claim.close()
        return None
    return claim
