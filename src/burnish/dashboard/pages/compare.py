"""Several runs on shared charts, with their results and the settings that differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import APIRouter, Query
from starlette.responses import HTMLResponse

from burnish.dashboard import wording
from burnish.dashboard.readings import history_of, noting_damage, standing_of
from burnish.dashboard.rendering import render
from burnish.dashboard.site import Site
from burnish.dashboard.visits import AnyViewer, TheSite, folder_of
from burnish.errors import shorten
from burnish.experiments.comparison.run_settings import flat_config
from burnish.experiments.reports import parts
from burnish.experiments.reports.document import Badge, Block, Cell, Code, Table, sections
from burnish.experiments.reports.history import History
from burnish.experiments.reports.parts import MAX_ARMS, MAX_SETTINGS
from burnish.experiments.reports.standing import Change, changes_of
from burnish.experiments.reports.text import as_name, counted
from burnish.openai_api.errors import ApiError
from burnish.runs.status import RunStatus

_NO_VERDICT = Badge("so far", "neutral")
_UNFOLDED = 6  # settings, beyond which they would push the curves out of sight
_CAUTIONS = {  # by the digest that differs
    "dev": "These runs have different held-out tasks, so their scores may not be comparable.",
    "environment": "These runs have different environments, so their rewards may differ in kind.",
}

router = APIRouter()


@dataclass
class Entry:
    """What could be read of one run."""

    run: RunStatus
    history: History = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    change: Change | None = None  # on the measure that it is judged by
    badge: Badge = _NO_VERDICT


@router.get("/compare")
def compare(
    viewer: AnyViewer, site: TheSite, run: Annotated[list[str], Query(default_factory=list)]
) -> HTMLResponse:
    names = list(dict.fromkeys(run))
    if len(names) > MAX_ARMS:
        cause = f"Up to {MAX_ARMS} runs can be overlaid, and these are {len(names):,}."
        raise ApiError(400, cause, param="run")
    problems: list[str] = []
    entries = [_entry(one, problems) for one in _found(site, names, problems)]
    curves = parts.charts({one.run.name: [one.history] for one in entries})
    blocks: dict[str, list[Block]] = {"": list(_differences(entries)), "Curves": list(curves)}
    return render(
        "compare.html",
        viewer,
        live=any(wording.is_going(one.run) for one in entries),
        names=[one.run.name for one in entries],
        rows=[(one, _change_cells(one, entries)) for one in entries],
        sections=sections(blocks),
        cautions=_cautions(entries),
        problems=problems,
        most=MAX_ARMS,
    )


def _found(site: Site, names: list[str], problems: list[str]) -> Iterator[RunStatus]:
    """A run that was ticked may have been deleted since, and then cannot be unticked."""
    for name in names:
        try:
            yield site.status(name)
        except ApiError as error:
            if error.status != 404:
                raise
            problems.append(f"There is no run {shorten(name)!r}, so it is left out.")


def _entry(run: RunStatus, problems: list[str]) -> Entry:
    entry = Entry(run)
    if folder := folder_of(run):
        with noting_damage(folder, problems):
            entry.history = history_of(folder)
            manifest = folder.manifest()
            entry.settings = flat_config(manifest["config"])
            entry.digests = {key: str(manifest["digests"].get(key)) for key in _CAUTIONS}
            if standing := standing_of(folder, run):
                entry.change = next(iter(changes_of(standing.verdict)), None)
                if standing.is_final:
                    entry.badge = parts.verdict_badge(standing.verdict.verdict)
    return entry


def _change_cells(entry: Entry, every: list[Entry]) -> list[Cell]:
    if not (change := entry.change):
        return []
    alike = (one.change for one in every if one.change and one.change.measure == change.measure)
    reach = parts.reach_of((one.difference or 0, one.interval) for one in alike)
    return parts.change_cells(change.difference, change.interval, reach, entry.badge)


def _differences(entries: list[Entry]) -> Iterator[Block]:
    known = [one for one in entries if one.settings]
    if len(known) < 2:
        return
    keys = sorted({key for one in known for key in one.settings})
    rows: list[list[Cell]] = [
        [Code(as_name(key)), *map(parts.setting, values)]
        for key in keys
        if _differ(values := [one.settings.get(key) for one in known])
    ]
    note = parts.only_the_first(MAX_SETTINGS, rows, "settings")
    title = f"They differ in {counted(len(rows), 'setting')}"
    columns = ["Setting", *(one.run.name for one in known)]
    yield Table(title, columns, rows[:MAX_SETTINGS], note, folded=len(rows) > _UNFOLDED)
    yield parts.notes("", [] if rows else ["Every setting is the same."])


def _cautions(entries: list[Entry]) -> list[str]:
    digests = [one.digests for one in entries if one.digests]
    return [text for key, text in _CAUTIONS.items() if _differ([one[key] for one in digests])]


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)
