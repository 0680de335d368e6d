"""`burnish predict` and `burnish export`."""

import sys
from typing import Annotated, Literal

import typer

from burnish.cli.output import JsonFlag, print_json, reporting_errors
from burnish.display.text import write
from burnish.invocation import from_here

app = typer.Typer()

RunArgument = Annotated[str, typer.Argument(help="NAME, NAME/step-N, or a run or adapter folder.")]


@app.command()
def predict(
    run: RunArgument,
    file: Annotated[str, typer.Argument(help="Rows in any format that training reads.")],
    to: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: STEM.predictions.jsonl.")
    ] = None,
    input_column: Annotated[str | None, typer.Option(help="Default: the one trained on.")] = None,
    system: Annotated[
        str | None, typer.Option(help="The system message. Default: the one trained with.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token.")] = 0.0,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="For a temperature above 0.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as compute.dtype=float32."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a trained model's reply to each row of a file. The same command resumes."""
    from burnish.api import predicting
    from burnish.config.source import parse_override

    with reporting_errors("Stopped. The same command resumes."):
        done = predicting.predict(
            run,
            file,
            to=to,
            input_column=input_column,
            system=system,
            temperature=temperature,
            max_tokens=max_tokens,
            seed=seed,
            overrides=dict(map(parse_override, assignments or [])),
        )
    if as_json:
        print_json(done)
    else:
        earlier = f" ({done.resumed:,} were already there)" * bool(done.resumed)
        write(f"{done.rows:,} row(s) are in {from_here(done.path)}{earlier}.", sys.stdout)
        if done.truncated:
            write(f"{done.truncated:,} were cut off: see --max-tokens.", sys.stdout)
    if done.errors:
        write(f"error: {done.errors:,} row(s) have no reply. First, {done.first_error}", sys.stderr)
        raise typer.Exit(1)


@app.command()
def export(
    run: RunArgument,
    to: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[
        Literal["peft", "merged", "gguf"],
        typer.Option(help="The adapter, or a whole model for transformers or for llama.cpp."),
    ] = "peft",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Of a whole model. Default: float32, which keeps all of the update."),
    ] = None,
    upload: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Also send it to a new, private Hub repository."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make that repository public.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a trained model, with a model card, in a form that other tools load."""
    from burnish.api import exporting
    from burnish.training.progress import size

    with reporting_errors("Stopped."):
        done = exporting.export(run, to, format=format, dtype=dtype, upload=upload, public=public)
    if as_json:
        print_json(done)
        return
    for warning in done.warnings:
        write(f"warning: {warning}", sys.stdout)
    if done.rounding:
        write(f"In {done.dtype}, {done.rounding}.", sys.stdout)
    place = from_here(done.path)
    write(f"Wrote {size(done.bytes)} to {place}. Its README.md says how to use it.", sys.stdout)
    if done.url:
        write(f"Uploaded to {done.url}", sys.stdout)
