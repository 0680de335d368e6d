"""Running arms and seeds."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.output import JsonFlag, print_json, progress_stream, reporting_errors

app = typer.Typer()


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(help="A TOML file with a base config, seeds and arms.")],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="IDS", help="Jobs by id, name, arm or number, with commas between."),
    ] = None,
    launch: Annotated[
        bool, typer.Option("--launch", help="Run the jobs that are not done. Else only plan.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --launch: return, and leave the sweep going.")
    ] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop the sweep and its jobs.")] = False,
    concurrency: Annotated[
        int | None, typer.Option(help="The most jobs at once. Default: the file's, or 1.")
    ] = None,
    skip_check: Annotated[
        bool, typer.Option("--skip-check", help="Do not check the environments first.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Plan or run a study: several arms of one config, each with several seeds."""
    from burnish.api.sweeping import Options, carry_out, words_of
    from burnish.display.sweeps import show_sweep
    from burnish.runs.submissions import LIVE

    with reporting_errors("Stopped. The same command resumes the sweep."):
        options = Options(words_of(only), launch, detach, cancel, concurrency, skip_check)
        status = carry_out(file, options, progress_stream(as_json))
        if as_json:
            print_json(status)
        else:
            show_sweep(status, options.flags(), sys.stdout)
    if launch and status.state != "done" and not (detach and status.state in LIVE):
        raise typer.Exit(1)
