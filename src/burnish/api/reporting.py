"""Writes reports, for `Run.report` and `compare`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from burnish.experiments.reports.destination import Destination
from burnish.experiments.reports.of_comparison import comparison_report
from burnish.experiments.reports.of_run import run_report
from burnish.runs.folder import RunFolder

if TYPE_CHECKING:
    from burnish.experiments.comparison.result import Comparison


class WrittenReport(BaseModel):
    path: Path
    format: str
    bytes: int


def checked_destination(to: str | os.PathLike[str]) -> Destination:
    """Raises `InputError` if no report could be written there."""
    return Destination.checked(to)


def write_comparison(comparison: "Comparison", destination: Destination) -> None:
    destination.write(comparison_report(comparison))


def write_run(run: RunFolder, to: str | os.PathLike[str] | None) -> WrittenReport:
    destination = Destination.checked(run.path / "report.html" if to is None else to)
    size = destination.write(run_report(run))
    return WrittenReport(path=destination.path, format=destination.format.name, bytes=size)
