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
from burnish.errors import shorten
from burnish.training.progress import Lines, Progress, StepReport

_KEPT_LINES = 10  # of a run's steps, this many stay on the screen


@contextmanager
def showing_progress(stream: TextIO | None) -> Iterator[Progress]:
    if stream is None:
        yield Lines(lambda line: None)
    elif stream.isatty() and not Console(file=stream).is_dumb_terminal:
        console = Console(file=stream, force_jupyter=False)
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield _Panel(live, stream)
    else:
        yield Lines(lambda line: _write_if_heard(line, stream))


def _write_if_heard(line: str, stream: TextIO) -> None:
    with suppress(BrokenPipeError):  # a reader that leaves must not end the run
        write(line, stream)


class _Panel:
    def __init__(self, live: Live, stream: TextIO) -> None:
        self._live, self._stream = live, stream
        self._sample = ""

    def note(self, text: str) -> None:
        style = "yellow" if text.startswith("warning") else ""
        self._live.console.print(self._text(text, style), soft_wrap=True)

    def step(self, report: StepReport) -> None:
        step, width = report.metrics["step"], self._live.console.width
        if report.sample is not None:
            self._sample = f"reply: {shorten(report.sample, max(width - 8, 20))}"
        if step == 1 or step % max(1, report.steps // _KEPT_LINES) == 0:
            self._live.console.print(self._text(report.line(sample_width=0), "dim"))
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(report.steps, step, width=16)
        row.add_row(f"step {step}/{report.steps}", bar, "  ".join(report.figures()))
        panel = Group(row, self._text(self._sample, "italic")) if step < report.steps else Group()
        self._live.update(panel, refresh=True)

    def _text(self, text: str, style: str) -> Text:
        return Text(printable(text, self._stream), style=style)
