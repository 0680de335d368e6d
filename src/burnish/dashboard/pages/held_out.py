"""The base's and the tuned model's replies to each held-out task, side by side."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, get_args

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from burnish.dashboard.links import run_url, view_url
from burnish.dashboard.paging import Page, PageNumber, Search, Step
from burnish.dashboard.readings import noting_damage
from burnish.dashboard.rollouts.marking import Excerpt, folded
from burnish.dashboard.rollouts.transcript import Entry, entries_of
from burnish.dashboard.stamps import Stamp, stamp_of
from burnish.dashboard.visits import Visit
from burnish.dashboard.wording import is_going
from burnish.experiments.reports.history import outcomes_file
from burnish.openai_api.errors import ApiError
from burnish.redaction import redact
from burnish.runs.checkpoints import by_step
from burnish.runs.folder import VERDICT_FILE, RunFolder
from burnish.training.outcome import Outcome
from burnish.types import CLOSE_THINKING

PAGE_SIZE, MAX_CHARACTERS = 20, 20_000

Finding = Literal["gained", "lost", "same", "unscored"]

_DEFAULTS = {"show": "all", "sort": "task", "page": 1}

router = APIRouter()


@dataclass(frozen=True)
class Pair:
    place: int
    base: Outcome
    tuned: Outcome

    @property
    def change(self) -> float | None:
        before, after = self.base.score, self.tuned.score
        return None if before is None or after is None else after - before

    @property
    def finding(self) -> Finding:
        if self.change is None:
            return "unscored"
        return "gained" if self.change > 0 else "lost" if self.change < 0 else "same"

    @cached_property
    def text(self) -> str:
        base, tuned = self.base, self.tuned
        parts = (base.task, base.environment, base.prompt, base.gold, base.reply, tuned.reply)
        return folded("\n".join(filter(None, (*parts, base.error, tuned.error))))


@router.get("/runs/{name}/held-out")
def held_out(
    visit: Visit,
    step: Step = None,
    show: Literal["all", Finding] = "all",
    q: Search = "",
    sort: Literal["task", "gain", "loss"] = "task",
    page: PageNumber = 1,
) -> HTMLResponse:
    folder, started_from = visit.folder, None
    steps = list(by_step(folder.path / "eval")) if folder else []
    if step and step not in steps:
        raise ApiError(404, f"The run has no evaluation of step {step:,}.")
    pairs: list[Pair] = []
    problems: list[str] = []
    if folder and steps:
        with noting_damage(folder, problems):
            started_from = folder.manifest()["config"]["train"].get("init_from_adapter")
            verdict = folder.read(VERDICT_FILE) if visit.run.state == "done" else None
            step = step or (verdict or {}).get("adapter_step")
        step = step if step in steps else steps[-1]
        with noting_damage(folder, problems):
            pairs = _pairs(folder, step, stamp_of(folder.path, map(outcomes_file, (0, step))))
    wanted = folded(q)
    found = [pair for pair in pairs if wanted in pair.text] if wanted else pairs
    counts = Counter(pair.finding for pair in found)
    chosen = [pair for pair in found if show in ("all", pair.finding)]
    if sort != "task":
        chosen.sort(key=lambda pair: pair.change or 0, reverse=sort == "gain")
    view = {"step": step, "show": show, "q": q, "sort": sort}
    address = partial(view_url, run_url(visit.run.name, "held-out"), _DEFAULTS, view)
    return visit.render(
        "held-out",
        live=is_going(visit.run) and address(page=page),  # a newer step does not displace this one
        page=Page.of(chosen, page, PAGE_SIZE),
        has_pairs=bool(pairs),
        counts={"all": len(found)} | {one: counts[one] for one in get_args(Finding)},
        steps=steps,
        step=step,
        started_from=started_from,
        view=view,
        address=address,
        entries=_entries,
        excerpt=Excerpt(q, MAX_CHARACTERS),
        problems=problems,
    )


@lru_cache(4)
def _pairs(run: RunFolder, step: int, _: Stamp) -> list[Pair]:
    base, tuned = (dict(_outcomes(run, one)) for one in (0, step))
    shared = (key for key in base if key in tuned)
    return [Pair(place, base[key], tuned[key]) for place, key in enumerate(shared, 1)]


def _outcomes(run: RunFolder, step: int) -> Iterator[tuple[tuple[Any, ...], Outcome]]:
    """By a key that both sides share. Two tasks may have the same id."""
    seen = Counter[tuple[str | None, str]]()
    for outcome in map(Outcome.model_validate, redact(run.lines(outcomes_file(step)))):
        seen[task := (outcome.environment, outcome.task)] += 1
        yield (*task, seen[task]), outcome


def _entries(reply: str) -> list[Entry]:
    """An episode's turns are stored as one text, in which their thinking cannot be told apart."""
    if reply.count(CLOSE_THINKING) > 1:
        return [Entry("assistant", reply)]
    return entries_of(reply, "assistant")
