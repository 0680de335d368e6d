"""A config with its loaded environment: as the user wrote them, or as a run froze them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.config.stored import stored_config
from burnish.envs.frozen.freezing import Footprint, footprint, thaw
from burnish.envs.host import Host, open_host
from burnish.envs.loaded import Contents
from burnish.envs.loader import Spec, locate
from burnish.envs.requirements import check_requirements
from burnish.runs.folder import Record, RunFolder


@dataclass(frozen=True)
class Job:
    """Its environment's workers live until the block that opened it ends."""

    config: Config
    requested: Config
    root: Path  # of relative paths
    run: RunFolder
    spec: Spec
    host: Host
    environment: Contents
    notes: list[str]
    created: datetime
    manifest: Record | None = None

    @property
    def runs_user_code(self) -> bool:
        return self.spec.kind == "code"

    @property
    def weights(self) -> dict[str, float]:
        """Each environment's share of the draws, by the name that its tasks carry."""
        return {"": 1.0}

    @cached_property
    def to_freeze(self) -> Footprint:
        """Cached, since it reads every file of the environment."""
        return Footprint(0, []) if self.manifest else footprint(self.spec, self.environment)

    @classmethod
    @asynccontextmanager
    async def new(cls, source: ConfigSource, run: RunFolder) -> AsyncIterator["Job"]:
        config, root = source.load(), source.folder
        wanted = config.environment
        check_requirements(wanted.pip, wanted.secrets)
        spec = locate(wanted.id, wanted.params, root)
        created = datetime.now().astimezone().replace(microsecond=0)
        async with open_host(spec, wanted, config.seed) as (host, contents):
            yield cls(config, config, root, run, spec, host, contents, source.notes(), created)

    @classmethod
    @asynccontextmanager
    async def frozen(cls, run: RunFolder, manifest: Record) -> AsyncIterator["Job"]:
        """It repeats the choices that were made for the run, whatever they would be now."""
        config, requested = (stored_config(manifest[key]) for key in ("config", "requested"))
        wanted = config.environment
        check_requirements(wanted.pip, wanted.secrets)
        spec, contents = thaw(manifest["environment"], wanted.params, run.path.absolute())
        past = (manifest["notes"], datetime.fromisoformat(manifest["created"]), manifest)
        async with open_host(spec, wanted, config.seed, contents) as (host, loaded):
            yield cls(config, requested, Path(), run, spec, host, loaded, *past)
