"""What is slow to read from a run, kept for as long as its files stay the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from burnish.config.stored import stored_config
from burnish.dashboard.stamps import Stamp, stamp_of
from burnish.errors import InputError
from burnish.experiments.reports.history import History, read_history
from burnish.experiments.reports.of_run import reading
from burnish.experiments.reports.standing import Standing
from burnish.runs.folder import MANIFEST_FILE, METRICS_FILE, SCORES_FILE, VERDICT_FILE, RunFolder
from burnish.runs.status import RunStatus

_EVALUATIONS = ("eval", SCORES_FILE)


def history_of(run: RunFolder) -> History:
    return _history(run, stamp_of(run.path, (METRICS_FILE, *_EVALUATIONS)))


def standing_of(run: RunFolder, status: RunStatus) -> Standing | None:
    stamp = stamp_of(run.path, (MANIFEST_FILE, VERDICT_FILE, *_EVALUATIONS))
    return _standing(run, status.state == "done", stamp)


@contextmanager
def noting_damage(run: RunFolder, problems: list[str]) -> Iterator[None]:
    """A page says what it cannot read, and shows the rest."""
    try:
        with reading(run):
            yield
    except InputError as error:
        problems += {str(error)} - set(problems)


@lru_cache(32)
def _history(run: RunFolder, _: Stamp) -> History:
    return read_history(run)


@lru_cache(32)
def _standing(run: RunFolder, is_done: bool, _: Stamp) -> Standing | None:
    return Standing.of(run, stored_config(run.manifest()["config"]), is_done)
