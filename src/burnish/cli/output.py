"""How every command reports: errors on stderr with their exit status, and JSON alone on stdout."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.display.text import write
from burnish.errors import BurnishError

if TYPE_CHECKING:
    from pydantic import BaseModel

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON, and progress on stderr.")
]


def print_json(result: "BaseModel") -> None:
    sys.stdout.buffer.write(result.model_dump_json().encode() + b"\n")


@contextmanager
def reporting_errors(when_stopped: str) -> Iterator[None]:
    try:
        yield
    except BurnishError as error:
        write(f"error: {error}", sys.stderr)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        write(when_stopped, sys.stderr)
        raise typer.Exit(1) from None
