"""`burnish.serve`."""

import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.api.serving_plan import Lineup
from burnish.blocking import interruptible, run_blocking
from burnish.display.text import write
from burnish.errors import InputError
from burnish.serving.address import bound, choose_key

if TYPE_CHECKING:
    from starlette.types import ASGIApp

Place = str | os.PathLike[str]


def serve(
    *runs: Place,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    adapters: Place | Sequence[Place] = (),
    revision: str | None = None,
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    max_context_tokens: int | None = None,
    max_queue: int = 1024,
) -> None:
    """Serve runs and their base model over OpenAI's API, until interrupted.

    Args:
        runs: Each a run's name, `NAME/step-N`, or a run or adapter folder. One may be the base
            model's Hub id or folder.
        host: Any but a loopback address needs a key.
        port: 0 picks a free one. The URL is printed once the server is ready.
        api_key: What clients must send. By default `BURNISH_API_KEY`, if that is set.
        adapters: Folders from under which clients may load adapters.
        revision: The base model's, on the Hub. By default the one that the runs were trained on.
        trust_remote_code: Run the base model's own code.
        overrides: Keys of `[compute]`, such as `{"compute.dtype": "float32"}`.
        max_context_tokens: The longest prompt with its reply. By default the model's limit.
        max_queue: How many replies may be waiting or in progress.
    """
    for name, limit in ("max_context_tokens", max_context_tokens), ("max_queue", max_queue):
        if limit is not None and limit < 1:
            raise InputError(f"{name} cannot be {limit}.", mend="Use 1 or more.")
    folders = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
    if not all(map(os.fspath, folders)):  # a script's empty variable must not allow its folder
        raise InputError("A folder of adapters has no name.", where="--adapters", mend="Name it.")
    allowed = [Path(folder).expanduser().absolute() for folder in folders]
    for file in filter(os.path.isfile, allowed):
        raise InputError(f"{file} is a file.", where="--adapters", mend="Name a folder.")
    given, key = [os.fspath(run) for run in runs], choose_key(api_key)
    with bound(host, port, key is not None) as listener:
        lineup = Lineup.of(given, revision, trust_remote_code, overrides or {})

        def announce(url: str) -> None:
            write(f"Serving {', '.join(lineup.names)} at {url}", sys.stdout)

        run_blocking(
            serving(lineup, listener, announce, key, allowed, max_context_tokens, max_queue)
        )


async def serving(
    lineup: Lineup,
    listener: socket.socket,
    on_ready: Callable[[str], None],
    key: str | None,
    folders: Sequence[Path],
    context: int | None,
    max_queue: int,
) -> None:
    """Until it is cancelled. The model is loaded here, on the thread that will compute with it."""
    with interruptible():
        from burnish.serving.server import run_server

        app = _load(lineup, key, folders, context, max_queue)
    await run_server(app, listener, on_ready)


def _load(
    lineup: Lineup, key: str | None, folders: Sequence[Path], context: int | None, max_queue: int
) -> "ASGIApp":
    from burnish.api.serving_models import Models
    from burnish.serving.answering import Answerer
    from burnish.serving.app import build_app
    from burnish.serving.catalog import Catalog
    from burnish.serving.engine import Engine

    models = Models(lineup, context)
    base, limits = models.base, models.limits
    engine = Engine(base.model, base.compute, limits.tokenizer)
    runs = [models.trained(name, trained) for name, trained in lineup.runs.items()]
    catalog = Catalog(models.untrained(), runs, folders, models.read, engine.forget)
    answerer = Answerer(engine, catalog, limits, max_queue)
    of_base = {"dtype": base.compute.placement.dtype, "quantization": base.blueprint.quantization}
    return build_app(catalog, answerer, key, limits.context, of_base)
