"""`burnish serve`."""

from contextlib import suppress
from typing import Annotated

import typer

from burnish.cli.output import reporting_errors

app = typer.Typer()


@app.command()
def serve(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="NAME, NAME/step-N, or a run or adapter folder. One may be the base model.",
        ),
    ],
    host: Annotated[str, typer.Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help="What clients must send. Default: $BURNISH_API_KEY.")
    ] = None,
    adapters: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Let clients load adapters from under this folder."),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="The base model's. Default: the one trained on.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the base model's own code.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as compute.dtype=float32."),
    ] = None,
    max_context_tokens: Annotated[
        int | None, typer.Option(help="The longest prompt with its reply. Default: the model's.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(help="How many replies may be waiting or in progress.")
    ] = 1024,
) -> None:
    """Serve runs and their base model over OpenAI's API."""
    from burnish.api import serving
    from burnish.config.source import parse_override

    with reporting_errors("Stopped."), suppress(KeyboardInterrupt):  # the way that a server ends
        serving.serve(
            *runs,
            host=host,
            port=port,
            api_key=api_key,
            adapters=adapters or (),
            revision=revision,
            trust_remote_code=trust_remote_code,
            overrides=dict(map(parse_override, assignments or [])),
            max_context_tokens=max_context_tokens,
            max_queue=max_queue,
        )
