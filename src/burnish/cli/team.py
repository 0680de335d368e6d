"""The team server's commands: starting it, logging in, keys, its queue, and deployments."""

import getpass
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from burnish.cli import env
from burnish.cli.output import JsonFlag, print_json, print_json_list, reporting_errors
from burnish.display.text import table, write
from burnish.errors import BurnishError
from burnish.invocation import command, from_here

if TYPE_CHECKING:
    from pydantic import BaseModel

app = typer.Typer()
keys = typer.Typer(no_args_is_help=True, help="Create, list and revoke a team server's keys.")
_PANEL = "With a team server"
app.add_typer(keys, name="keys", rich_help_panel=_PANEL)

Port = Annotated[int, typer.Option(help="0 picks a free one.")]


@app.command()
def ui(port: Port = 8100) -> None:
    """Show this machine's runs in a browser."""
    from burnish.dashboard.ui import ui

    with reporting_errors("Stopped."):
        ui(port=port)


class _ServerCommand(TyperCommand):
    """Bad usage is bad configuration too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _failing_in_one_line():
            try:
                return super().parse_args(ctx, args)
            except typer.TyperException as error:
                from burnish.serving.address import ServerError

                raise ServerError(error.format_message()) from None


@contextmanager
def _failing_in_one_line() -> Iterator[None]:
    """For a service manager's log."""
    with reporting_errors("Stopped."):
        try:
            yield
        except BurnishError as error:
            error.cause, error.mend = " ".join(f"{error.cause} {error.mend}".split()), ""
            raise


@app.command(cls=_ServerCommand, rich_help_panel=_PANEL)
def server(
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Port = 8200,
    concurrency: Annotated[
        int | None, typer.Option(help="Jobs at once. Default: 1, or one for each of --gpus.")
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="0,1,…", help="Share these out among the jobs.")
    ] = None,
    max_models: Annotated[
        int, typer.Option(help="Base models in memory, for deployments and chats.")
    ] = 2,
    max_upload_mb: Annotated[int, typer.Option(help="For one environment or job.")] = 1000,
    share: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIABLE", help="Give every job this variable, such as HF_TOKEN."),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="For its database. Default: .server in the runs folder."),
    ] = None,
    new_admin_key: Annotated[
        bool, typer.Option("--new-admin-key", help="Print another, as a first start does.")
    ] = False,
) -> None:
    """Serve the runs folder to a team, with a queue and a dashboard. Members' code runs here."""
    from burnish.server.running import run_server

    with _failing_in_one_line():
        run_server(
            host=host,
            port=port,
            concurrency=concurrency,
            gpus=gpus,
            max_models=max_models,
            max_upload_mb=max_upload_mb,
            share=share or (),
            data=data,
            new_admin_key=new_admin_key,
        )


@app.command(rich_help_panel=_PANEL)
def login(
    url: Annotated[str | None, typer.Argument(help="Without it, show who is logged in.")] = None,
    key: Annotated[
        str | None, typer.Option(help="Default: $BURNISH_SERVER_KEY, or it is asked for.")
    ] = None,
) -> None:
    """From now on, work on a team server's runs."""
    from burnish.api import team
    from burnish.client import login as logins
    from burnish.client.connection import Connection, is_exposed

    with reporting_errors("Stopped."):
        if url is None:
            with Connection(logins.required()) as server:
                url, caller = server.url, server.caller
        else:
            if is_exposed(url := logins.checked_url(url)):
                write("warning: over http, the network can read keys and secrets.", sys.stderr)
            caller = team.login(url, key or os.environ.get(logins.KEY_VARIABLE) or _typed_key())
            if os.environ.get(logins.SERVER_VARIABLE, url) not in ("", url):
                write(f"warning: {logins.SERVER_VARIABLE} is set, and comes first.", sys.stderr)
    write(f"Logged in to {url} as {caller.user} ({caller.role}).", sys.stdout)
    write(f"For this machine's runs: {command('--local')} …, or {command('logout')}", sys.stdout)


@app.command(rich_help_panel=_PANEL)
def logout() -> None:
    """Forget the stored key, and work on this machine's runs again."""
    from burnish.client.login import forget

    with reporting_errors("Stopped."):
        write("Logged out." if forget() else "No login was stored.", sys.stdout)


@keys.command()
def create(
    user: Annotated[str, typer.Argument(help="Whose it is. Keys of one name own the same runs.")],
    role: Annotated[Literal["read-only", "member", "admin"], typer.Option()] = "member",
    as_json: JsonFlag = False,
) -> None:
    """Make a key. A member can run any code on the server."""
    from burnish.api.team import create_key

    with reporting_errors("Stopped."):
        key = create_key(user, role=role)
    _show(key, as_json, f"The key of {user} ({role}), which is shown only this once: {key.key}")


@keys.command("list")
def list_keys(as_json: JsonFlag = False) -> None:
    """List the keys, by their ids."""
    from burnish.api.team import list_keys

    with reporting_errors("Stopped."):
        _list(list_keys(), as_json, ("id", "user", "role", "created", "revoked"), "")


@keys.command()
def revoke(
    id: Annotated[str, typer.Argument(help="From `keys list`.")], as_json: JsonFlag = False
) -> None:
    """Refuse a key from now on. Its user's runs, jobs and deployments stay."""
    from burnish.api.team import revoke_key

    with reporting_errors("Stopped."):
        key = revoke_key(id)
    _show(key, as_json, f"Revoked the key {key.id}, of {key.user}.")


@app.command(rich_help_panel=_PANEL)
def queue(
    cancel: Annotated[str | None, typer.Option(metavar="ID", help="Stop this job.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the jobs that are running or waiting on the server."""
    from burnish.api.team import cancel_job, list_jobs

    with reporting_errors("Stopped."):
        if cancel is None:
            columns = ("id", "kind", "name", "owner", "state", "waiting")
            _list(list_jobs(), as_json, columns, "The queue is empty.")
        else:
            _show(job := cancel_job(cancel), as_json, f"The job's state is {job.state}.")


@app.command(rich_help_panel=_PANEL)
def deploy(
    run: Annotated[str, typer.Argument(help="NAME, or NAME/step-N.")],
    name: Annotated[
        str | None, typer.Option(help="The `model` that clients ask for. Default: RUN.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Put a run's adapter behind the server's OpenAI-style endpoint."""
    from burnish.api import team

    with reporting_errors(f"Stopped waiting. See `{command('deployments')}`."):
        write(f"Loading {run}…", sys.stderr)
        made = team.deploy(run, name=name)
    _show(made, as_json, f"Serving the model {made.name!r} at {made.url}, for any of its keys.")


@app.command(rich_help_panel=_PANEL)
def undeploy(name: Annotated[str, typer.Argument(help="From `deployments`.")]) -> None:
    """Stop serving a deployment. Its run is not affected."""
    from burnish.api import team

    with reporting_errors("Stopped."):
        team.undeploy(name)
    write(f"Undeployed {name}.", sys.stdout)


@app.command(rich_help_panel=_PANEL)
def deployments(as_json: JsonFlag = False) -> None:
    """List what the server's endpoint serves."""
    from burnish.api.team import list_deployments

    with reporting_errors("Stopped."):
        columns = ("name", "run", "base", "owner", "state", "error")
        _list(list_deployments(), as_json, columns, "Nothing is deployed.")


@env.app.command(rich_help_panel=_PANEL)
def push(
    environment: Annotated[str, typer.Argument(help="A folder or a file, or harbor:FOLDER.")],
    name: Annotated[str | None, typer.Option(help="Default: the folder's or file's.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Publish a version that never changes. The whole team can read it."""
    from burnish.api.team import push_environment

    with reporting_errors("Stopped. The same command sends only what is missing."):
        pushed = push_environment(environment, name=name)
    id_ = "harbor:" * environment.startswith("harbor:") + pushed.id
    _show(pushed, as_json, f'Pushed {pushed.files:,} file(s). In a config: id = "{id_}"')


@env.app.command("list", rich_help_panel=_PANEL)
def list_environments(as_json: JsonFlag = False) -> None:
    """List the published versions, with each environment's latest first."""
    from burnish.api.team import list_environments

    with reporting_errors("Stopped."):
        columns = ("id", "pushed", "files", "bytes")
        _list(list_environments(), as_json, columns, "Nothing has been pushed.")


@env.app.command(rich_help_panel=_PANEL)
def pull(
    id: Annotated[str, typer.Argument(help="From `env list`. Without @VERSION, the latest.")],
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="A new folder. Default: its name.")
    ] = None,
) -> None:
    """Fetch a published environment. Read its code before you run it."""
    from burnish.api.team import pull_environment

    with reporting_errors("Stopped."):
        write(f"Wrote {from_here(pull_environment(id, to))}.", sys.stdout)


def _typed_key() -> str:
    try:
        return getpass.getpass("Key: ") if sys.stdin.isatty() else sys.stdin.readline()
    except EOFError:
        return ""


def _show(result: "BaseModel", as_json: bool, words: str) -> None:
    print_json(result) if as_json else write(words, sys.stdout)


def _list(found: Sequence["BaseModel"], as_json: bool, columns: Sequence[str], none: str) -> None:
    """A column that has nothing in it is left out."""
    if as_json:
        return print_json_list(found)
    shown = [name for name in columns if any(getattr(one, name) is not None for one in found)]
    rows = [[str(getattr(one, name) or "") for name in shown] for one in found]
    return write("\n".join(table(shown, rows)) if found else none, sys.stdout)
