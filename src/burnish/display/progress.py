"""Progress as a live panel in a terminal, and as plain flushed lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from burnish.display.text import printable, write
from burnish.training.progress import STEP_LINE, Say

_KEPT_LINES = 10  # of a run's steps, this many stay on the screen


@contextmanager
def showing_progress(stream: TextIO | None) -> Iterator[Say]:
    if stream is None:
        yield lambda line: None
    elif stream.isatty() and not Console(file=stream).is_dumb_terminal:
        console = Console(file=stream, force_jupyter=False)
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield _Panel(live, stream).say
    else:
        yield lambda line: _write_if_heard(line, stream)


def _write_if_heard(line: str, stream: TextIO) -> None:
    with suppress(BrokenPipeError):  # a reader that leaves must not end the run
        write(line, stream)


class _Panel:
    def __init__(self, live: Live, stream: TextIO) -> None:
        self._live, self._stream = live, stream
        self._sample = ""

    def say(self, line: str) -> None:
        console = self._live.console
        if not (parts := STEP_LINE.fullmatch(line)):
            style = "yellow" if line.startswith("warning") else ""
            console.print(self._text(line, style), soft_wrap=True)
            return
        step, steps = int(parts["step"]), int(parts["steps"])
        self._sample = parts["reply"] or self._sample
        if step == 1 or step % max(1, steps // _KEPT_LINES) == 0:
            console.print(self._text(line[: parts.end("figures")], "dim"))
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(steps, step, width=16)
        row.add_row(f"step {step}/{steps}", bar, self._text(parts["figures"], ""))
        panel = Group(row, self._text(self._sample, "italic")) if step < steps else Group()
        self._live.update(panel, refresh=True)

    def _text(self, text: str, style: str) -> Text:
        return Text(printable(text, self._stream), style=style)
