"""`burnish env`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from burnish.api.scaffolding import Kind, setup_environment
from burnish.cli.output import JsonFlag, print_json, progress_stream, reporting_errors
from burnish.display.text import write
from burnish.errors import InputError, shorten
from burnish.invocation import command

app = typer.Typer(no_args_is_help=True, help="Write, check, score and screen environments.")


@app.command()
def setup(
    folder: Annotated[Path, typer.Argument(help="Where to write it.")],
    kind: Annotated[Kind, typer.Option(help="What to start from.")] = "single-turn",
) -> None:
    """Write an environment to start from, with its data and configs."""
    from burnish.runs.folder import is_run_name

    with reporting_errors("Stopped."):
        files, sft, grpo = (
            setup_environment(folder, kind=kind),
            folder / "sft.toml",
            folder / "grpo.toml",
        )
        tasks = [file for file in files if file.is_relative_to(folder / "tasks")]
        written = [f"{len(tasks):,} files in {folder / 'tasks'}"] * bool(tasks)
        for what in (*written, *(file for file in files if file not in tasks)):
            write(f"wrote {what}", sys.stdout)
        if tasks:  # its GRPO config goes on from the run called sft
            steps = [command("env", "test", sft), command("train", sft)]
            steps += [command("env", "screen", grpo, "--whole-dev"), command("train", grpo)]
        else:  # or a second starter's run would have the first one's name
            name = ("--name", folder.name) if is_run_name(folder.name) else ()
            steps = [command("env", "test", grpo), command("train", sft, *name)]
        write("\nnext  " + "\n      ".join(steps), sys.stdout)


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

    with reporting_errors("Stopped."):
        parsed = parse_params(params)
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


@app.command()
def screen(
    config: Annotated[Path, typer.Argument(help="A TOML file.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="For --merge: the shards. Default: those beside the manifest."),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(help="The manifest. Default: the config's, or STEM.screened.json."),
    ] = None,
    environment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which one, if the config has several.")
    ] = None,
    attempts: Annotated[int | None, typer.Option(help="At each task. Default: 8.")] = None,
    min_passes: Annotated[
        int | None, typer.Option(help="The fewest to keep a task. Default: 1/4 of the attempts.")
    ] = None,
    max_passes: Annotated[
        int | None, typer.Option(help="The most to keep a task. Default: 3/4 of the attempts.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="The lowest score that is a pass. Default: 1.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="The most new tasks to screen.")] = None,
    after: Annotated[
        list[Path] | None,
        typer.Option(metavar="MANIFEST", help="An earlier round, whose tasks are skipped."),
    ] = None,
    whole_dev: Annotated[
        bool, typer.Option("--whole-dev", help="Keep the environment's dev, whole and unscreened.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Screen only this part, from 1/N to N/N.")
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Join finished shards into the manifest.")
    ] = False,
    url: Annotated[
        str | None, typer.Option(help="An OpenAI-style endpoint, in place of the config's model.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model's name at --url. Default: the config's.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds the key for --url.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(help="Episodes at once. Default: those of a training step.")
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Keep the tasks that the model passes only sometimes, in a manifest that `train` takes."""
    from burnish.api.screening import Options, carry_out
    from burnish.config.source import parse_override
    from burnish.display.progress import showing_progress
    from burnish.display.screening import show_screening

    with reporting_errors("Stopped. The same command resumes the screening."):
        if files and not merge:
            mend = "Add --merge if it is a shard. Each earlier manifest takes its own --after."
            raise InputError(f"{files[0]} would be ignored.", mend=mend)
        overrides = dict(map(parse_override, assignments or []))
        options = Options(
            *(attempts, min_passes, max_passes, threshold, limit, after or [], whole_dev),
            *(parse_shard(shard), url, model, api_key_env, concurrency),
        )
        with showing_progress(progress_stream(as_json)) as say:
            result = carry_out(config, overrides, environment, to, files or merge, options, say)
    if as_json:
        print_json(result)
    else:
        show_screening(result, sys.stdout)


def parse_params(assignments: list[str] | None) -> dict[str, Any]:
    from burnish.config.source import parse_override

    try:
        return dict(map(parse_override, assignments or []))
    except InputError as error:
        raise InputError(error.cause, where="--param", mend="Write --param name=value.") from None


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)):
        raise InputError(f"--shard cannot be {shorten(text)!r}.", mend="Write it like --shard 1/4.")
    return int(parts[1]), int(parts[2])
