"""A run's checkpoints. One is compared with its checksums only when that is asked for."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from burnish.dashboard.links import run_url
from burnish.dashboard.paging import Page, PageNumber, Step
from burnish.dashboard.readings import noting_damage
from burnish.dashboard.stamps import Stamp, stamp_of
from burnish.dashboard.visits import Visit
from burnish.experiments.reports.history import is_number
from burnish.runs.checkpoints import Checkpoint, best_step, checkpoints
from burnish.runs.folder import SCORES_FILE, Record

PAGE_SIZE = 50

router = APIRouter()


@dataclass(frozen=True)
class Row:
    step: int
    saved: str | None
    bytes: int
    score: float | None
    loss: float | None
    is_whole: bool | None  # None unless it was checked


@router.get("/runs/{name}/checkpoints")
def checkpoint_list(visit: Visit, page: PageNumber = 1, check: Step = None) -> HTMLResponse:
    folder, scores, best = visit.folder, {}, None
    shown = Page.of(checkpoints(folder)[::-1] if folder else [], page, PAGE_SIZE)
    problems: list[str] = []
    if folder:
        with noting_damage(folder, problems):
            scores = {score["step"]: score for score in folder.lines(SCORES_FILE)}
            best = best_step(folder)
    if check and check not in (one.step for one in shown.items):
        problems.append(f"This page has no checkpoint of step {check:,} to check.")
    return visit.render(
        "checkpoints",
        page=shown,
        rows=[_row(one, scores.get(one.step, {}), one.step == check) for one in shown.items],
        best=best,
        address=partial(run_url, visit.run.name, "checkpoints"),
        problems=problems,
    )


def _row(checkpoint: Checkpoint, scored: Record, is_to_check: bool) -> Row:
    saved, is_whole = None, None
    with suppress(OSError):  # it may be pruned meanwhile
        moment = datetime.fromtimestamp(checkpoint.path.stat().st_mtime, UTC)
        saved = moment.isoformat(timespec="seconds")
    if is_to_check:
        names = sorted(file.name for file in checkpoint.path.glob("*"))
        is_whole = _is_whole(checkpoint, stamp_of(checkpoint.path, names))
    score, loss = (scored[key] if is_number(scored.get(key)) else None for key in ("score", "loss"))
    return Row(checkpoint.step, saved, checkpoint.size(), score, loss, is_whole)


@lru_cache(64)  # a live page asks again every few seconds
def _is_whole(checkpoint: Checkpoint, _: Stamp) -> bool:
    return checkpoint.is_whole()
