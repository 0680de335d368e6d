"""The `burnish` command."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from burnish.api import chatting
from burnish.api.training import carry_out
from burnish.cli.conversation import converse
from burnish.config.source import parse_override
from burnish.display.reports import show
from burnish.display.text import write
from burnish.errors import BurnishError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"burnish {version('burnish')}")
        raise typer.Exit


@app.callback()
def burnish(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Teach an open language model a task with LoRA, and find out whether it worked."""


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
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as JSON, and progress on stderr.")
    ] = False,
) -> None:
    """Train or resume a run, and say whether the model got better."""
    with _reporting_errors("Stopped. The same command resumes the run."):
        overrides = dict(map(parse_override, assignments or []))
        if as_json:
            with _stdout_to_stderr():
                result = carry_out(config, name, overrides, dry_run, sys.stderr)
            sys.stdout.buffer.write(result.model_dump_json().encode() + b"\n")
        else:
            show(carry_out(config, name, overrides, dry_run, sys.stdout), sys.stdout)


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
    with _reporting_errors("Stopped."):
        converse(chatting.chat(run, system=system, temperature=temperature, max_tokens=max_tokens))


@contextmanager
def _reporting_errors(when_stopped: str) -> Iterator[None]:
    try:
        yield
    except BurnishError as error:
        write(f"error: {error}", sys.stderr)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        write(when_stopped, sys.stderr)
        raise typer.Exit(1) from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever a reward function or its child processes print must not mix with the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _interrupt(*_: object) -> None:
    signal.raise_signal(signal.SIGINT)


def main() -> None:
    # A shell's background job starts with Ctrl-C ignored, and SIGTERM relies on its handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _interrupt)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    app(prog_name="burnish")
