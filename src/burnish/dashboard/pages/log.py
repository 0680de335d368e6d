"""A run's log, a stretch at a time, so that its size does not matter."""

import os
import re
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import HTMLResponse

from burnish.dashboard.links import run_url
from burnish.dashboard.visits import Visit
from burnish.dashboard.wording import is_going
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import LOG_FILE

STRETCH_BYTES = 2**17

Offset = Annotated[int | None, Query(ge=0, le=2**62)]

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TONES = {"warning": "warning", "error": "bad"}

router = APIRouter()


@dataclass(frozen=True)
class Stretch:
    text: str = ""
    start: int = 0
    end: int = 0
    size: int = 0  # of the whole log

    def passages(self) -> list[tuple[str, str]]:
        """Lines as a terminal would leave them, joined while they have the same tone."""
        lines = re.findall(r".*\n|.+", _COLOUR.sub("", self.text).replace("\r\n", "\n"))
        last_drawn = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
        by_tone = groupby(last_drawn, lambda line: _TONES.get(line.partition(": ")[0], ""))
        return [(tone, "".join(own)) for tone, own in by_tone]


@router.get("/runs/{name}/log")
def log(visit: Visit, before: Offset = None, after: Offset = None) -> HTMLResponse:
    """The last of what lies between two offsets. A live page asks for what is after its end."""
    folder, stretch = visit.folder, Stretch()
    # A supervisor writes the reason for a failure after it has recorded the end.
    may_grow = is_going(visit.run) or bool(folder and folder.is_claimed())
    try:
        if folder:
            stretch = read_stretch(folder.path / LOG_FILE, after or 0, before, may_grow)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise ApiError(409, f"Cannot read the run's log: {error.strerror}.") from None
    live = may_grow and before is None and run_url(visit.run.name, "log", after=stretch.end)
    return visit.render("log", stretch=stretch, before=before, after=after, live=live)


def read_stretch(path: Path, after: int, before: int | None, may_grow: bool) -> Stretch:
    """Whole lines, so that no secret is cut in two, unless one line fills the stretch."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        end = size if before is None else min(before, size)
        start = min(max(after, end - STRETCH_BYTES), end)
        file.seek(max(start - 1, 0))
        is_at_a_line = not start or file.read(1) == b"\n"
        data = file.read(end - start)
    first = 0 if is_at_a_line else data.find(b"\n") + 1 or len(data)
    last = len(data) if end == size and not may_grow else data.rfind(b"\n") + 1
    if first >= last:
        first, last = (0, len(data)) if len(data) == STRETCH_BYTES else (last, last)
    return Stretch(data[first:last].decode(errors="replace"), start + first, start + last, size)
