"""`sweep` and `compare`, on the server."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.client.connection import PATIENT, Connection, route
from burnish.client.following import Follower, secrets_for
from burnish.client.login import Login
from burnish.client.project import Project, absolute, check_places
from burnish.client.wire import Compared, CompareRequest, SweepOrder
from burnish.config.source import ConfigSource
from burnish.errors import InputError
from burnish.experiments.comparison.result import Comparison
from burnish.experiments.sweeps.file import SweepFile
from burnish.experiments.sweeps.jobs import jobs_of, pick
from burnish.experiments.sweeps.status import SweepStatus
from burnish.experiments.sweeps.study import check_concurrency
from burnish.runs.folder import is_run_name
from burnish.runs.submissions import LIVE
from burnish.training.progress import Say

if TYPE_CHECKING:
    from burnish.api.sweeping import Options
    from burnish.experiments.reports.destination import Destination


def sweep(login: Login, file: str | os.PathLike[str], options: "Options", say: Say) -> SweepStatus:
    with Connection(login) as server:
        if options.cancel:
            path = route("sweeps", name_of_sweep(file), "cancel")
            status = server.call("POST", path, SweepStatus, timeout=PATIENT)
        else:
            status = _ordered(server, SweepFile.read(file), options, say)
    here = Path(file) if Path(file).is_file() else Path(status.file.name)  # cancelled by its name
    return status.model_copy(update={"server": login.url, "file": absolute(here)})


def compare(
    login: Login,
    references: Sequence[str | list[str]],
    vary: list[str],
    baseline: str | None,
    report: "Destination | None",
) -> Comparison:
    asked = {"references": references, "vary": vary, "baseline": baseline}
    kind = report and report.path.suffix.lower()[1:]
    with Connection(login) as server:
        request = CompareRequest.model_construct(**asked, report=kind)  # type: ignore[arg-type]
        found = server.call("POST", route("comparisons"), Compared, request, timeout=PATIENT)
        comparison = server.parsed(Comparison, found.comparison)
    if report and found.report is not None:
        report.store(found.report.encode(errors="replace"))
    return comparison


def name_of_sweep(file: str | os.PathLike[str]) -> str:
    """From its file, or as it is given."""
    is_name = is_run_name(given := os.fspath(file)) and not given.endswith(".toml")
    return given if is_name and not Path(given).is_file() else SweepFile.read(file).name


def _ordered(server: Connection, file: SweepFile, options: "Options", say: Say) -> SweepStatus:
    check_concurrency(options.concurrency)
    jobs, path = jobs_of(file), route("sweeps", file.name)
    picked = jobs if options.only is None else pick(jobs, options.only)
    for one in picked:
        check_places(one.config)
    project = Project(server, say)
    say(f"On {server.url}, as {server.caller.user}.")
    if not options.launch:
        with suppress(InputError):  # it has not been launched
            if (going := server.call("GET", path, SweepStatus)).state in LIVE:
                return going
    needed = [name for job in picked for name in job.config.needed_variables()]
    _take(project, file, jobs[0].source)
    bundle, origin = project.send(file.path, publish=options.launch)
    order = SweepOrder(
        project=bundle,
        secrets=secrets_for(needed, say),
        only=options.only,
        concurrency=options.concurrency,
        launch=options.launch,
        skip_check=options.skip_check,
    )
    job = Follower(server, say, origin).carry_out(order, options.detach)
    if job.result is None:
        return server.call("GET", path, SweepStatus)
    return server.parsed(SweepStatus, job.result)


def _take(project: Project, file: SweepFile, first: ConfigSource) -> None:
    """An arm's path starts at the sweep's file, or else at the base config."""
    assert first.path
    base, homes = ConfigSource.read(first.path, {}), (file.path.parent, first.folder)
    settings = dict(file.source.settings)
    if "arms" in settings:
        arms = file.outline.arms.items()
        settings["arms"] = {name: project.take("", table, *homes) for name, table in arms}
    if "grid" in settings:
        settings["grid"] = project.take("", file.outline.grid, *homes)
    project.take_config(base, base.settings, [first.load()])
    settings["base"] = os.path.relpath(absolute(first.path), absolute(file.path.parent))
    project.write(file.source, settings)
