"""`burnish.compare`."""

import os
from collections.abc import Sequence
from typing import Any

from burnish.client.login import current
from burnish.experiments.comparison.arms import Reference, line_up
from burnish.experiments.comparison.contrasting import comparison_of
from burnish.experiments.comparison.result import Comparison
from burnish.experiments.sweeps.file import SweepFile
from burnish.runs.reference import is_name


def compare(
    *references: Reference,
    vary: str | Sequence[str] = (),
    baseline: str | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Sets runs and evaluations, or the arms of one sweep, against the first or the `baseline`.

    Runs that differ only in their seeds form one arm, and so does a list of them. `vary` declares
    an A/B: InputError is raised unless those settings differ, and no others. `report` is a file
    to write, ending in .html, .md or .csv.
    """
    destination = None
    if report is not None:
        from burnish.api import reporting  # late, since most comparisons do without it

        destination = reporting.checked_destination(report)
    listed = [vary] if isinstance(vary, str) else vary
    keys = [key.strip() for keys in listed for key in keys.split(",")]
    if (login := current()) and (names := _on_the_server(references)):
        from burnish.api.remote.sweeping import compare as compare_there

        return compare_there(login, names, keys, baseline, destination)
    comparison = comparison_among(references, keys, baseline)
    if destination:
        reporting.write_comparison(comparison, destination)
    return comparison


def comparison_among(
    references: Sequence[Reference], vary: list[str], baseline: str | None
) -> Comparison:
    return comparison_of(line_up(references, baseline), vary)


def are_names(reference: Reference) -> bool:
    """Whether it holds no path."""
    if isinstance(reference, os.PathLike):
        return False
    if isinstance(reference, str) and is_name(reference, with_step=True):
        return True
    parts = reference.split(",") if isinstance(reference, str) else reference
    return all(isinstance(part, str) and is_name(part, with_step=True) for part in parts)


def _on_the_server(references: Sequence[Reference]) -> list[Any]:
    """None of them if any is a path, unless that is a sweep's file."""
    match references:
        case [str() | os.PathLike() as file] if os.fspath(file).endswith(".toml"):
            return [SweepFile.read(file).name]
    return [*references] if all(map(are_names, references)) else []
