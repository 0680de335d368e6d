"""What the user asked for, and how that relates to any run that already has the name."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.envs.loaded import Contents
from burnish.envs.loader import load_environment, locate
from burnish.errors import InputError, shorten
from burnish.runs.folder import Record, RunFolder

# They leave the gradient as it is, so a run that ran out of memory may resume with others.
_MEMORY_KEYS = {"token_budget", "activation_checkpointing"}


@dataclass(frozen=True)
class Job:
    config: Config
    root: Path  # of relative paths
    environment: Contents
    played: Any
    run: RunFolder

    @classmethod
    def read(cls, source: ConfigSource, name: str | None) -> "Job":
        config = source.load()
        if name is None:
            name = source.path.stem if source.path else Path(config.environment.id).resolve().stem
        run = RunFolder.named(name)
        run.check_not_foreign()
        wanted = config.environment
        loaded = load_environment(locate(wanted.id, wanted.params, source.folder))
        return cls(config, source.folder, loaded.contents(), loaded.environment, run)

    @cached_property
    def identity(self) -> Record:
        """What must be the same for a run to be this job."""
        requested = json.loads(self.config.model_dump_json(exclude_unset=True))
        tasks = hashlib.sha256()
        for split in (self.environment.train, self.environment.dev):
            for task in (*split, None):
                tasks.update(_canonical(task and vars(task) | {"_place": None}))
        digests = {
            "config": hashlib.sha256(_canonical(requested)).hexdigest(),
            "environment": self.environment.code_digest,
            "tasks": tasks.hexdigest(),
        }
        return {"requested": requested, "digests": digests}

    @cached_property
    def earlier(self) -> Record | None:
        """The manifest of the run that this job continues, if it continues one."""
        if not self.run.exists() or self.run.ended_empty():
            return None
        manifest = self.run.manifest()
        if changes := list(self._changes(manifest)):
            raise InputError(
                f"The run {self.run.path.name!r} exists, and this is not the same job:\n    "
                + "\n    ".join(changes[:10]),
                where=str(self.run.path),
                mend="Give the new run its own name, with --name.",
            )
        return manifest

    @property
    def config_to_run(self) -> Config:
        """A resumed run repeats the choices that were made for it, whatever they would be now."""
        if not self.earlier:
            return self.config
        stored = Config.model_validate(self.earlier["config"])
        changed = self.config.compute.model_dump(include=_MEMORY_KEYS, exclude_none=True)
        return stored.updated(compute=stored.compute.updated(**changed))

    @cached_property
    def created(self) -> datetime:
        if self.earlier:
            return datetime.fromisoformat(self.earlier["created"])
        return datetime.now().astimezone().replace(microsecond=0)

    def _changes(self, manifest: Record) -> Iterator[str]:
        requested = (manifest["requested"], self.identity["requested"])
        before, now = (
            dict(_flat(Config.model_validate(one).model_dump(exclude={"compute": _MEMORY_KEYS})))
            for one in requested
        )
        for key in sorted(before | now):
            if before.get(key) != now.get(key):
                old, new = (shorten(side.get(key), 40) for side in (before, now))
                yield f"{key} was {old}, and is now {new}"
        for digest, subject in (("environment", "the environment's code"), ("tasks", "the data")):
            if manifest["digests"][digest] != self.identity["digests"][digest]:
                yield f"{subject} has changed"


def _canonical(value: Any) -> bytes:
    """Objects that JSON cannot hold count by type alone: their text may hold an address."""
    try:
        return json.dumps(
            value, sort_keys=True, default=lambda other: type(other).__name__
        ).encode()
    except TypeError:  # keys that JSON cannot hold or sort
        return _canonical({key: item for key, item in value.items() if key in ("id", "input")})


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
