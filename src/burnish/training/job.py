"""What the user asked for, and how that relates to any run that already has the name."""

import hashlib
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.envs.host import Host, open_host
from burnish.envs.loaded import Contents
from burnish.envs.loader import Spec, locate
from burnish.envs.requirements import check_requirements
from burnish.errors import InputError, shorten
from burnish.runs.folder import Record, RunFolder

# They leave the gradient as it is, so a run that ran out of memory or time may resume with others.
_MEMORY_KEYS = {"token_budget", "activation_checkpointing"}
_TASK_FIELDS = ("id", "input", "output", "metadata")
_FREE_KEYS = {
    "compute": _MEMORY_KEYS,
    "environment": {"timeout_seconds", "workers", "max_check_calls", "pip", "secrets"},
}


@dataclass(frozen=True)
class Job:
    config: Config
    root: Path  # of relative paths
    run: RunFolder
    spec: Spec
    host: Host
    environment: Contents
    notes: list[str]

    @classmethod
    @asynccontextmanager
    async def open(cls, source: ConfigSource, name: str | None) -> AsyncIterator["Job"]:
        """Loads the environment, whose workers live until the block ends."""
        config = source.load()
        wanted = config.environment
        check_requirements(wanted.pip, wanted.secrets)
        place = partial(locate, wanted.id, wanted.params, source.folder)
        if name is None:
            name = source.path.stem if source.path else place().name
        run = RunFolder.named(name)
        run.check_not_foreign()
        spec = place(_pinned_commit(run, wanted.id))
        async with open_host(spec, wanted, config.seed) as (host, contents):
            yield cls(config, source.folder, run, spec, host, contents, source.notes())

    @cached_property
    def identity(self) -> Record:
        """What must be the same for a run to be this job."""
        requested = json.loads(self.config.model_dump_json(exclude_unset=True))
        tasks = hashlib.sha256()
        for split in (self.environment.train, self.environment.dev):
            for task in (*split, None):
                tasks.update(
                    _canonical(task and {name: getattr(task, name) for name in _TASK_FIELDS})
                )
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
            dict(_flat(Config.model_validate(one).model_dump(exclude=_FREE_KEYS)))
            for one in requested
        )
        for key in sorted(before | now):
            if before.get(key) != now.get(key):
                old, new = (shorten(side.get(key), 40) for side in (before, now))
                yield f"{key} was {old}, and is now {new}"
        for digest, subject in (("environment", "the environment's code"), ("tasks", "the data")):
            if manifest["digests"][digest] != self.identity["digests"][digest]:
                yield f"{subject} has changed"


def _pinned_commit(run: RunFolder, id_: str) -> str | None:
    """A run goes on with the source that it began with, although its branch has moved."""
    manifest = run.manifest() if run.exists() and not run.ended_empty() else None
    if manifest and manifest["requested"]["environment"]["id"] == id_:
        commit: str | None = manifest.get("environment", {}).get("commit")
        return commit
    return None


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
