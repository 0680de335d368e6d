"""The `burnish` command. Each subcommand imports what it needs, so that the others start fast."""

import atexit
import gc
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import comparison, env, evaluation, results, runs, serve, sweeps, team
from burnish.cli.output import (
    RESUMABLE,
    DetachFlag,
    JsonFlag,
    LaunchFlag,
    progress_stream,
    report,
    reporting_errors,
)
from burnish.invocation import hint_with

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(env.app, name="env")
app.add_typer(runs.app, name="runs")
app.add_typer(evaluation.app)
app.add_typer(sweeps.app)
app.add_typer(comparison.app)
app.add_typer(results.app)
app.add_typer(serve.app)
app.add_typer(team.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"burnish {version('burnish')}")
        raise typer.Exit


@app.callback()
def burnish(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
    local: Annotated[
        bool, typer.Option("--local", help="Work on this machine, though you are logged in.")
    ] = False,
) -> None:
    """Teach an open language model a task with LoRA, and find out whether it worked."""
    if local:
        from burnish.client.login import LOCAL, SERVER_VARIABLE

        os.environ[SERVER_VARIABLE] = LOCAL
        hint_with("--local")


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A TOML file.")],
    name: Annotated[str | None, typer.Option(help="The run's name. Default: the file's.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and show the plan.")
    ] = False,
    detach: DetachFlag = False,
    launch: LaunchFlag = False,
    skip_check: Annotated[
        bool, typer.Option("--skip-check", help="Train without checking the environment first.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train or resume a run, and say whether the model got better."""
    from burnish.api.training import Options, carry_out
    from burnish.config.source import parse_override

    with reporting_errors(RESUMABLE):
        overrides = dict(map(parse_override, assignments or []))
        options = Options(dry_run, detach, skip_check, launch)
        report(carry_out(config, name, overrides, options, progress_stream(as_json)), as_json)


@app.command()
def chat(
    run: Annotated[str, typer.Argument(help="NAME, NAME/step-N, or a run or adapter folder.")],
    system: Annotated[
        str | None, typer.Option(help="The system message. Default: the one trained with.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token.")] = 0.0,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
) -> None:
    """Talk to a trained model. Each line is a message, and /new starts afresh."""
    from burnish.api import chatting
    from burnish.cli.conversation import converse

    with reporting_errors("Stopped."):
        converse(chatting.chat(run, system=system, temperature=temperature, max_tokens=max_tokens))


def _interrupt(*_: object) -> None:
    signal.raise_signal(signal.SIGINT)


def main() -> None:
    # A shell's background job starts with Ctrl-C ignored, and SIGTERM relies on its handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _interrupt)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gc.set_threshold(100_000)  # or collections take a fifth of the time that torch takes to import
    atexit.register(gc.freeze)  # or the last ones take more than a second
    app(prog_name="burnish")
