"""`burnish runs`."""

import json
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from burnish.cli.output import (
    RESUMABLE,
    DetachFlag,
    JsonFlag,
    LaunchFlag,
    print_json,
    print_json_list,
    progress_stream,
    report,
    reporting_errors,
)
from burnish.display.text import write
from burnish.errors import InputError
from burnish.invocation import from_here

app = typer.Typer(no_args_is_help=True, help="See, report on, stop, resume and delete runs.")

RunName = Annotated[str, typer.Argument(help="A run's name or folder.")]


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the runs in $BURNISH_RUNS, or ./runs; or on the team server."""
    from burnish.api.runs import list_runs
    from burnish.client.login import current
    from burnish.display.runs import run_table
    from burnish.runs.folder import runs_root

    with reporting_errors("Stopped."):
        runs = list_runs()
        if as_json:
            print_json_list(runs)
        else:
            place = f"on {login.url}" if (login := current()) else f"in {runs_root()}"
            _print(run_table(runs) if runs else [f"There are no runs {place}."])


@app.command()
def status(run: RunName, as_json: JsonFlag = False) -> None:
    """Show a run's state, its last step and its hardware."""
    from burnish.api.runs import Run
    from burnish.display.runs import status_lines

    with reporting_errors("Stopped."):
        found = Run(run).status()
        print_json(found) if as_json else _print(status_lines(found))


@app.command()
def log(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends.")] = False,
    rollouts: Annotated[bool, typer.Option("--rollouts", help="Show episodes instead.")] = False,
    step: Annotated[int | None, typer.Option(help="Only this step's episodes.")] = None,
    best: Annotated[int | None, typer.Option(help="Only this many, of highest reward.")] = None,
    worst: Annotated[int | None, typer.Option(help="Only this many, of lowest reward.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's log, or its episodes."""
    from burnish.api.runs import Run
    from burnish.display.runs import rollout_lines

    with reporting_errors("Stopped following. The run is not affected."):
        found = Run(run)
        if rollouts or (step, best, worst) != (None, None, None):
            if follow:
                raise InputError("Rollouts cannot be followed.", mend="Leave out --follow.")
            chosen = found.rollouts(step=step, best=best, worst=worst)
            if as_json:
                return print_json_list(chosen)
            return _print(line for rollout in chosen for line in rollout_lines(rollout))
        lines = []
        for line in found.log(follow=follow):
            lines.append(line)
            if follow or not as_json:
                write(line, progress_stream(as_json))
        if as_json:
            print(json.dumps(lines))
        if follow:
            state = found.status().state
            write(f"The run's state is {state}.", progress_stream(as_json))
            raise typer.Exit(state != "done")
    return None


@app.command()
def checkpoints(run: RunName, as_json: JsonFlag = False) -> None:
    """List a run's checkpoints, and verify them."""
    from burnish.api.runs import Run
    from burnish.display.runs import checkpoint_table

    with reporting_errors("Stopped."):
        found = Run(run).checkpoints()
        if as_json:
            print_json_list(found)
        else:
            _print(checkpoint_table(found) if found else ["The run has no checkpoints."])


@app.command("report")
def report_(
    run: RunName,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A .html, .md or .csv file. By default report.html in the run's folder.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a run's verdict, curves, replies and settings to one file that works offline."""
    from burnish.api.runs import Run

    with reporting_errors("Stopped."):
        written = Run(run).report(to)
        print_json(written) if as_json else _print([f"Wrote {from_here(written.path)}."])


@app.command()
def cancel(
    run: RunName,
    force: Annotated[
        bool,
        typer.Option("--force", help="Kill its job, or give that up if its cluster is gone."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Save a run and stop it."""
    from burnish.api.runs import Run

    with reporting_errors("The run has been asked to stop."):
        found = Run(run).cancel(force=force)
        if as_json:
            print_json(found)
        else:
            _print([f"The run's state is {found.state}, after step {found.step}."])


@app.command()
def resume(
    run: RunName, detach: DetachFlag = False, launch: LaunchFlag = False, as_json: JsonFlag = False
) -> None:
    """Go on with a run, from its own frozen copy of the config and the environment."""
    from burnish.api.runs import Run

    with reporting_errors(RESUMABLE):
        report(Run(run)._resume(detach, launch, progress_stream(as_json)), as_json)


@app.command()
def delete(
    run: RunName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask in a terminal.")] = False,
) -> None:
    """Delete a run's folder, with its adapter and checkpoints."""
    from burnish.api.runs import Run

    with reporting_errors("Stopped."):
        found = Run(run)
        if not yes and sys.stdin.isatty():
            typer.confirm(f"Delete {run} for good?", abort=True)
        found.delete()
        _print([f"Deleted {run}."])


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        write(line, sys.stdout)
