"""Reads an order: which names it needs, and how much room. None of the sender's code runs here."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.api.launching import stored_verdict
from burnish.client.bundle import Bundle
from burnish.client.wire import EvalOrder, ExportOrder, Order, ResumeOrder, SweepOrder, TrainOrder
from burnish.config.paths import ENVIRONMENT_KEYS
from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.config.stored import stored_config
from burnish.dashboard.site import Viewer
from burnish.envs.loader import HARBOR
from burnish.envs.published import TEAM
from burnish.errors import InputError
from burnish.experiments.identity import leaves
from burnish.experiments.sweeps.file import SweepFile
from burnish.experiments.sweeps.jobs import jobs_of, pick
from burnish.experiments.sweeps.study import check_concurrency, record_of
from burnish.runs.folder import RunFolder, has_run
from burnish.server.environments import Environments
from burnish.server.files import Files
from burnish.server.jobs.folder import Ticket
from burnish.server.lookup import existing_run
from burnish.server.owners import Owners, Thing
from burnish.server.settings import Settings

_NOT_OF_THE_WORK = {"secrets", "launch", "skip_check"}
_MAX_DEPTH = 32


@dataclass
class Request:
    """With no `slots` it is light work, such as a plan, and waits for no training."""

    ticket: Ticket
    slots: int = 0
    claims: list[Thing] = field(default_factory=list)
    configs: Sequence[Config] = ()

    @property
    def fingerprint(self) -> str:
        order = self.ticket.order.model_dump(mode="json", exclude=_NOT_OF_THE_WORK)
        versions = {id_: one.environment.version for id_, one in self.ticket.published.items()}
        return hashlib.sha256(json.dumps([order, versions], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Intake:
    settings: Settings
    files: Files
    environments: Environments
    owners: Owners

    def read(self, order: Order, viewer: Viewer) -> Request:
        order = order.model_copy(update={"secrets": {}})
        match order:
            case TrainOrder():
                return self._train(order, viewer)
            case ResumeOrder():
                return self._resume(order)
            case SweepOrder():
                return self._sweep(order, viewer)
            case EvalOrder():
                return self._evaluate(order, viewer)
            case ExportOrder():
                existing_run(order.run, with_step=True)
                return Request(Ticket(order=order, name=order.run))

    def _train(self, order: TrainOrder, viewer: Viewer) -> Request:
        run = Thing("run", RunFolder.named(order.name).name)
        with self._glimpse(order.project) as (root, entry):
            config = ConfigSource.read(entry, {}).load()
            ticket = Ticket(order=order, name=order.name, project=project_of(run))
            self._pin(ticket, entry.parent.relative_to(root), _ids_in([config]), viewer)
        starts = not order.dry_run and (order.launch or not config.launcher.is_remote)
        return Request(ticket, self._slots([config]) if starts else 0, [run], [config])

    def _resume(self, order: ResumeOrder) -> Request:
        config = stored_config((run := existing_run(order.run)).manifest()["config"])
        starts = not stored_verdict(run) and (order.launch or not config.launcher.is_remote)
        slots = self._slots([config]) if starts else 0
        return Request(
            Ticket(order=order, name=run.name), slots, [Thing("run", run.name)], [config]
        )

    def _sweep(self, order: SweepOrder, viewer: Viewer) -> Request:
        check_concurrency(order.concurrency)
        with self._glimpse(order.project) as (root, entry):
            jobs = jobs_of(file := SweepFile.read(entry))
            if not (home := jobs[0].source.folder.resolve()).is_relative_to(root):
                raise InputError("The sweep's base config was not sent with it.", key="base")
        picked = jobs if order.only is None else pick(jobs, order.only)
        wanted = min(order.concurrency or file.outline.concurrency, len(jobs))
        at_once, sweep = min(wanted, self.settings.concurrency), Thing("sweep", file.name)
        ticket = Ticket(order=order, name=file.name, project=project_of(sweep))
        ticket.sweep = record_of(file, jobs, picked, at_once)
        if at_once < wanted:
            ticket.notes = [f"warning: the server runs {at_once} job(s) at a time, not {wanted}."]
        configs = [job.config for job in picked]
        self._pin(ticket, home.relative_to(root), _ids_in(job.config for job in jobs), viewer)
        shares_gpus = self.settings.gpus and not any(one.launcher.is_remote for one in configs)
        slots = max(self._slots(configs), 1 if shares_gpus else min(at_once, len(picked)))
        claims = [sweep, *(Thing("run", job.name) for job in jobs)]
        return Request(ticket, slots * order.launch, claims, configs)

    def _evaluate(self, order: EvalOrder, viewer: Viewer) -> Request:
        if order.run is not None:
            existing_run(order.run, with_step=True)
        _check_settings(order)
        with self._glimpse(order.project) as (root, entry):
            settings = ConfigSource.read(entry, order.overrides).overridden()
        stated = {".".join(key): value for key, value in leaves(settings)}
        scored = order.run or order.model or stated.get("train.init_from_adapter")
        if order.split == "test" and isinstance(scored, str):
            self._require_own_test(scored.partition("/")[0], viewer)
        ids = [value for key, value in stated.items() if ENVIRONMENT_KEYS.fullmatch(key)]
        ticket = Ticket(order=order, name=order.run or order.model or entry.stem)
        self._pin(
            ticket, entry.parent.relative_to(root), [*ids, order.environment, *order.also], viewer
        )
        return Request(ticket, slots=1)

    def _require_own_test(self, name: str, viewer: Viewer) -> None:
        if has_run(name):  # or else it is a model
            mend = "A score on test is recorded in the run."
            self.owners.require(viewer, Thing("run", name), mend)

    def _pin(self, ticket: Ticket, home: Path, ids: Iterable[Any], viewer: Viewer) -> None:
        """An id without a version means the one that is the latest now."""
        ticket.home = str(home)
        for id_ in {one.removeprefix(HARBOR) for one in ids if isinstance(one, str)}:
            if id_.startswith(TEAM):
                ticket.published[id_] = found = self.environments.find(id_, viewer.name or "")
                if found.environment.id != id_:
                    ticket.notes.append(f"Using {found.environment.id}.")

    def _slots(self, configs: Iterable[Config]) -> int:
        needed = max(map(_gpus_of, configs)) if self.settings.gpus else 1
        if needed > self.settings.concurrency:
            cause = f"The job needs {needed} GPUs, and the server has {self.settings.concurrency}."
            raise InputError(cause, key="compute.processes", mend="Ask for fewer.")
        return needed

    @contextmanager
    def _glimpse(self, project: Bundle) -> Iterator[tuple[Path, Path]]:
        """Its folder and its entry, as links to the stored files."""

        def link(digest: str, path: Path) -> None:
            path.unlink()
            path.symlink_to(self.files.folder / digest)

        if project.entry is None:
            raise InputError("The project does not say which of its files is the config.")
        self.files.size_of(project)
        with tempfile.TemporaryDirectory(prefix="burnish-order-") as folder:
            project.write(root := Path(folder).resolve(), link)
            yield root, root / project.entry


def project_of(thing: Thing) -> str:
    """Always the same place, so that a run can tell when its sources have been edited."""
    return f"projects/{hashlib.sha256(thing.claim.encode()).hexdigest()[:16]}"


def _check_settings(order: EvalOrder) -> None:
    """Of all that an order has, only these may be any JSON."""
    with suppress(ValueError):
        order.model_dump(mode="json", include={"params", "overrides"})
        if all(key.count(".") < _MAX_DEPTH for key in order.overrides):
            return
    cause = "The params or overrides are nested too deeply, or hold text that is not Unicode."
    raise InputError(cause, mend="Check them.")


def _ids_in(configs: Iterable[Config]) -> Iterator[str]:
    return (member.id for config in configs for member in config.every_member.values())


def _gpus_of(config: Config) -> int:
    if config.launcher.is_remote:
        return 1
    devices = [config.compute.device, *(config.sampler.devices if config.sampler else ())]
    numbers = [int(one[5:]) + 1 for one in devices if one.startswith("cuda:")]
    return max([config.processes_per_node, *numbers])
