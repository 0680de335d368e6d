"""`train` and `runs resume`, on the server."""

from typing import TYPE_CHECKING

from burnish.client.connection import Connection, route
from burnish.client.following import Follower, secrets_for
from burnish.client.login import Login
from burnish.client.project import Project, check_places
from burnish.client.wire import JobNews, ResumeOrder, RunSettings, TrainOrder
from burnish.config.source import ConfigSource
from burnish.launch.plan import LaunchPlan
from burnish.runs.status import RunStatus
from burnish.training.preview import Preview
from burnish.training.progress import Say
from burnish.training.verdict import Verdict

if TYPE_CHECKING:
    from burnish.api.training import Options, Result


def train(login: Login, source: ConfigSource, name: str, options: "Options", say: Say) -> "Result":
    check_places(config := source.load())
    with Connection(login) as server:
        project = Project(server, say)
        say(f"On {server.url}, as {server.caller.user}.")
        file = project.take_config(source, source.overridden(), [config])
        is_plan = options.dry_run or (config.launcher.is_remote and not options.launch)
        bundle, origin = project.send(file, publish=not is_plan)
        order = TrainOrder(
            name=name,
            project=bundle,
            secrets=secrets_for(config.needed_variables(), say),
            dry_run=options.dry_run,
            launch=options.launch,
            skip_check=options.skip_check,
        )
        job = Follower(server, say, origin).carry_out(order, options.detach)
        return _result(server, job, options.detach)


def resume(login: Login, name: str, detach: bool, launch: bool, say: Say) -> "Result":
    with Connection(login) as server:
        order = ResumeOrder(run=name, launch=launch, secrets=secrets_of_run(server, name, say))
        return _result(server, Follower(server, say).carry_out(order, detach), detach)


def status_on(server: Connection, name: str) -> RunStatus:
    status = server.call("GET", route("runs", name), RunStatus)
    return status.model_copy(update={"server": server.url})


def secrets_of_run(server: Connection, name: str, say: Say) -> dict[str, str]:
    """Only for one's own run: another's code would be handed whichever variables it names."""
    settings = server.call("GET", route("runs", name, "settings"), RunSettings)
    if settings.owner == server.caller.user:
        return secrets_for(settings.secrets, say)
    if settings.secrets:
        say("warning: the run names secrets, and it is not yours, so none of yours is sent.")
    return {}


def _result(server: Connection, job: JobNews, detach: bool) -> "Result":
    if job.result and "summary" in job.result:
        return server.parsed(LaunchPlan if "job" in job.result else Preview, job.result)
    if detach:
        return status_on(server, job.name)
    return server.parsed(Verdict, job.result).model_copy(update={"server": server.url})
