"""`burnish env`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from burnish.api.scaffolding import Kind, setup_environment
from burnish.cli.output import JsonFlag, print_json, reporting_errors
from burnish.display.text import write
from burnish.errors import InputError
from burnish.invocation import command

app = typer.Typer(no_args_is_help=True, help="Write and check environments.")


@app.command()
def setup(
    folder: Annotated[Path, typer.Argument(help="Where to write it.")],
    kind: Annotated[Kind, typer.Option(help="What to start from.")] = "single-turn",
) -> None:
    """Write an environment to start from, with its data and configs."""
    with reporting_errors("Stopped."):
        for file in setup_environment(folder, kind=kind):
            write(f"wrote {file}", sys.stdout)
        write(f"\nnext  {command('env', 'test', folder / 'grpo.toml')}", sys.stdout)
        write(f"      {command('train', folder / 'sft.toml')}", sys.stdout)


@app.command()
def test(
    environment: Annotated[
        str,
        typer.Argument(help="A folder, file or other id; or a config, to check its limits too."),
    ],
    algorithm: Annotated[
        str | None, typer.Option(help="sft, grpo or opd. Default: the config's, or grpo.")
    ] = None,
    params: Annotated[
        list[str] | None,
        typer.Option(
            "--param",
            metavar="KEY=VALUE",
            help="For the environment. Among several: NAME.KEY=VALUE.",
        ),
    ] = None,
    max_calls: Annotated[
        int | None, typer.Option(min=0, help="The most scorer calls for each environment.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="An episode's seconds. Default: the config's, or 15.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Play gold and wrong answers, and report what would spoil training. Loads no model."""
    from burnish.api.checking import check_environment
    from burnish.config.source import parse_override

    with reporting_errors("Stopped."):
        try:
            parsed = dict(map(parse_override, params or []))
        except InputError as error:
            raise InputError(
                error.cause, where="--param", mend="Write --param name=value."
            ) from None
        write(f"Checking {environment}…", sys.stderr)
        report = check_environment(
            environment,
            algorithm=algorithm,
            params=parsed,
            max_calls=max_calls,
            timeout_seconds=timeout,
            quiet=as_json,
        )
    if as_json:
        print_json(report)
    raise typer.Exit(int(report.status == "fail"))
