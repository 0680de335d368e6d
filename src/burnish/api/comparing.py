"""`burnish.compare`."""

import os
from collections.abc import Sequence
from typing import Any

from burnish.client.login import current
from burnish.errors import InputError, shorten
from burnish.experiments.comparison.arms import Name, Reference, line_up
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
    """None of them if they are paths, unless that is a sweep's file."""
    match references:
        case [str() | os.PathLike() as file] if os.fspath(file).endswith(".toml"):
            return [SweepFile.read(file).name]
    if all(map(are_names, references)):
        return [one if isinstance(one, str) else [*_parts(one)] for one in references]
    for name in (part for one in references for part in _parts(one) if are_names(part)):
        raise InputError(  # or it would stand for this machine's run of that name
            f"{shorten(name)!r} means a run on the server, and a path means one on this machine.",
            mend="Give only names or only paths, or put --local before the command's name.",
        )
    return []


def _parts(reference: Reference) -> Sequence[Name]:
    if isinstance(reference, str):
        is_path = os.path.lexists(reference.partition("/step-")[0])  # which may have commas
        return [reference] if is_path else reference.split(",")
    return [reference] if isinstance(reference, os.PathLike) else reference
