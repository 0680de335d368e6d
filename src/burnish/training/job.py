"""A config with its loaded environments: as the user wrote them, or as a run froze them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.config.stored import stored_config
from burnish.envs.frozen.freezing import Footprint
from burnish.envs.frozen.members import footprint_of, freeze_members, thaw_members
from burnish.envs.host import Host
from burnish.envs.loaded import Contents
from burnish.envs.mixture import Member, Router, check_needs, combined, locate_members, open_members
from burnish.runs.folder import Record, RunFolder
from burnish.training.progress import Say
from burnish.training.selection import read_manifests, select_members
from burnish.training.sight import sight_of


@dataclass(frozen=True)
class Job:
    """Its environments' workers live until the block that opened it ends."""

    config: Config
    requested: Config
    root: Path  # of relative paths
    run: RunFolder
    members: dict[str, Member]
    notes: list[str]
    created: datetime
    manifest: Record | None = None

    @property
    def host(self) -> Host:
        return Router(self.members)

    @cached_property
    def environment(self) -> Contents:
        """All members' tasks, each with the name that `host` routes it by."""
        return combined(self.members, self.config)

    @property
    def runs_user_code(self) -> bool:
        return any(member.spec.kind == "code" for member in self.members.values())

    @property
    def weights(self) -> dict[str, float]:
        """Each environment's share of the draws, by the name that its tasks carry."""
        return self.config.weights

    @cached_property
    def to_freeze(self) -> Footprint:
        """Cached, since it reads every file of the environments."""
        return Footprint(0, []) if self.manifest else footprint_of(self.members)

    def freeze(self, into: Path) -> Record:
        """Writes the environments into a run's folder, and gives the manifest's entry for them."""
        return freeze_members(self.members, into)

    @classmethod
    @asynccontextmanager
    async def new(
        cls, source: ConfigSource, run: RunFolder, say: Say, to_screen: str | None = None
    ) -> AsyncIterator["Job"]:
        """With `to_screen`, it has only the environment of that name, and all of its tasks."""
        config, root = source.load(), source.folder
        if to_screen:
            config = config.updated(environments={to_screen: config.environments[to_screen]})
        manifests = read_manifests(config, root) if to_screen is None else {}
        check_needs(config)
        specs = locate_members(config, root, sight_of(config, root))
        sources = {name: (spec, None) for name, spec in specs.items()}
        created = datetime.now().astimezone().replace(microsecond=0)
        async with open_members(config, sources, say) as members:
            members = select_members(members, manifests)
            yield cls(config, config, root, run, members, source.notes(), created)

    @classmethod
    @asynccontextmanager
    async def frozen(cls, run: RunFolder, manifest: Record) -> AsyncIterator["Job"]:
        """It repeats the choices that were made for the run, whatever they would be now."""
        config, requested = (stored_config(manifest[key]) for key in ("config", "requested"))
        check_needs(config)
        sources = thaw_members(manifest["environment"], config, run.path.absolute())
        past = (manifest["notes"], datetime.fromisoformat(manifest["created"]), manifest)
        async with open_members(config, sources) as members:
            yield cls(config, requested, Path(), run, members, *past)
