"""A sweep's jobs: each arm's config under each seed, with an id and a name that do not change."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.config.paths import FUNCTION_KEYS, is_path_key
from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.config.text import missing_file
from burnish.errors import BurnishError, InputError, shorten, suggest
from burnish.experiments.identity import identity_of, is_placement, settings_of
from burnish.experiments.sweeps.file import Arm, KeyPath, Override, SweepFile
from burnish.experiments.sweeps.stored import StoredJob
from burnish.runs.folder import is_run_name
from burnish.training.amending import digest

_ID_LENGTH, _LONGEST_NAME = 8, 100
_AROUND_A_PATH = re.compile(r"(harbor:)?(.*?)((?<=\.py):\w+)?", re.DOTALL)


@dataclass(frozen=True)
class SweepJob:
    number: int  # its place in the order of starting
    id: str
    name: str
    arm: Arm
    config: Config
    source: ConfigSource

    def stored(self) -> StoredJob:
        return StoredJob(id=self.id, name=self.name, arm=self.arm.name, seed=self.config.seed)


def jobs_of(file: SweepFile) -> list[SweepJob]:
    """Seed by seed, so that a sweep that is half done has some of every arm."""
    path = file.path.parent / os.path.expanduser(file.outline.base)  # noqa: PTH111 (any ~user)
    if not os.path.isfile(path):  # noqa: PTH113 (never an error)
        with file.source.locating_errors():
            raise missing_file(path, "base config", key="base")
    base = ConfigSource.read(path, {})
    jobs: list[SweepJob] = []
    for seed in file.outline.seeds or (None,):
        for arm in file.arms:
            with blaming_arm(file, arm, base):
                source = _source(file, base, arm, seed)
                config = source.load()
            name = _name(file.name, arm.name, config.seed)
            jobs.append(SweepJob(len(jobs) + 1, _id(config, arm), name, arm, config, source))
    with file.source.locating_errors():
        _refuse_twins(jobs)
    return jobs


def pick(jobs: list[SweepJob], only: Iterable[str]) -> list[SweepJob]:
    """Each word is a job's id, its name, its arm's name or its number, tried in that order."""
    meanings: dict[str, list[SweepJob]] = {str(job.number): [job] for job in jobs}
    arms: dict[str, list[SweepJob]] = {}
    for job in jobs:
        arms.setdefault(job.arm.name.partition("+")[0], []).append(job)
        arms.setdefault(job.arm.name, []).append(job)
    meanings |= arms | {word: [job] for job in jobs for word in (job.name, job.id)}
    picked: set[int] = set()
    for word in only:
        if word not in meanings:
            hint = suggest(word, meanings)
            mend = "Use the ids, names, arms or numbers that the plan shows."
            raise InputError(
                f"The sweep has no job or arm {shorten(word)!r}.",
                where="--only",
                mend=hint if hint.startswith("Did") and not word.isdigit() else mend,
            )
        picked |= {job.number for job in meanings[word]}
    if not picked:
        raise InputError("No job is named.", where="--only", mend="Name some, or leave it out.")
    return [job for job in jobs if job.number in picked]


@contextmanager
def blaming_arm(file: SweepFile, arm: Arm, base: ConfigSource) -> Iterator[None]:
    """Says whose error it is, and finds its key in the sweep file or else in the base config."""
    try:
        yield
    except BurnishError as error:
        own = next((one for one in arm.overrides if one.overlaps(error.key)), None)
        if own:
            error.key = f"{own.table}.{max(own.key, error.key, key=len)}"
        if len(file.arms) > 1 or own:
            error.cause = f"Arm {arm.name!r}: {error.cause}"
        with (file.source if own else base).locating_errors():
            raise


def _source(file: SweepFile, base: ConfigSource, arm: Arm, seed: int | None) -> ConfigSource:
    settings = dict(base.settings) | ({} if seed is None else {"seed": seed})
    for override in arm.overrides:
        value = _from_the_base(override, file.path.parent, base.folder)
        settings = _merged(settings, override.path, value, override.key)
    return replace(base, settings=settings)


def _merged(table: Mapping[str, Any], path: KeyPath, value: Any, key: str) -> dict[str, Any]:
    name, inner = path[0], table.get(path[0], {})
    if len(path) == 1:
        return {**table, name: inner if value == {} and isinstance(inner, dict) else value}
    if not isinstance(inner, dict):
        raise InputError(f"{name!r} is a value, not a section.", key=key, mend="Check the key.")
    return {**table, name: _merged(inner, path[1:], value, key)}


def _from_the_base(override: Override, written_in: Path, base: Path) -> Any:
    """A path starts at the file that it is written in, and a job's all start at its config."""
    value = override.value
    if not (parts := isinstance(value, str) and _AROUND_A_PATH.fullmatch(value)):
        return value
    kind, place, function = parts.groups("")
    is_path = function if override.key in FUNCTION_KEYS else is_path_key(override.key)
    if not (is_path and place):
        return value
    is_there = os.path.exists(written_in / place)  # noqa: PTH110 (never an error)
    if written_in.resolve() == base.resolve() or Path(place).is_absolute() or not is_there:
        return value
    return kind + os.path.relpath(written_in.resolve() / place, base.resolve()) + function


def _id(config: Config, arm: Arm) -> str:
    """Where a job runs counts only if that is what its arm is about."""
    identity = identity_of(config)
    declared = {
        key: value
        for key, value in settings_of(config).items()
        if is_placement(key) and any(override.overlaps(key) for override in arm.overrides)
    }
    return (digest([identity, declared]) if declared else identity)[:_ID_LENGTH]


def _name(sweep: str, arm: str, seed: int) -> str:
    start, end = f"{sweep}-{arm}", f"-s{seed}"
    if not is_run_name(start + end):
        end = f"-{digest(start)[:6]}{end}"
    return start[: _LONGEST_NAME - len(end)] + end


def _refuse_twins(jobs: list[SweepJob]) -> None:
    seen: dict[str, SweepJob] = {}
    for job in jobs:
        marks = (digest(settings_of(job.config)), job.id, f"name {job.name.casefold()}")
        same_config, same_id, same_name = (seen.setdefault(mark, job) for mark in marks)
        if (twin := same_config) is not job or (twin := same_id) is not job:
            raise InputError(
                f"The arms {twin.arm.name!r} and {job.arm.name!r} are the same job.",
                key=job.arm.table,
                mend="Remove one. An override that repeats the base config or a default "
                "changes nothing.",
            )
        if same_name is not job:
            raise InputError(
                f"The arms {same_name.arm.name!r} and {job.arm.name!r} would share a run's folder.",
                key=job.arm.table,
                mend="Name them apart, by more than case.",
            )
