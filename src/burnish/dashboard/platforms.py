"""Asks SLURM, Ray and Modal about their jobs, on a thread that no page waits long for."""

import math
import time
from collections.abc import Iterable
from threading import Lock, Thread

from burnish.launch.tracking import refresh_all
from burnish.runs.folder import RunFolder
from burnish.runs.submissions import News, open_submission

_REST_SECONDS, _PATIENCE_SECONDS = 5, 0.25


class Enquirer:
    """It asks only while somebody looks. What it hears goes into the runs' folders."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._wanted: set[RunFolder] = set()
        self._doubts: dict[RunFolder, News] = {}
        self._due = -math.inf  # and infinite while a round of questions is under way

    def ask_about(self, runs: Iterable[RunFolder]) -> bool:
        """Whether the answers came at once. If not, a later look finds them."""
        with self._lock:
            self._wanted.update(runs)
            if not self._wanted or time.monotonic() < self._due:
                return False
            asking = Thread(target=self._ask, args=[self._wanted], daemon=True)
            self._wanted, self._due = set(), math.inf
        asking.start()
        asking.join(_PATIENCE_SECONDS)
        return not asking.is_alive()

    def doubt_about(self, run: RunFolder) -> News | None:
        """News of a problem, which the folder may have been unable to store."""
        news = self._doubts.get(run)
        submission = open_submission(run) if news else None
        return news if news and submission and submission.token == news.token else None

    def _ask(self, runs: set[RunFolder]) -> None:
        try:
            heard = refresh_all(runs)
            others = {run: news for run, news in self._doubts.items() if run not in runs}
            self._doubts = others | {run: one for run, one in heard.items() if one and one.problem}
        finally:
            self._due = time.monotonic() + _REST_SECONDS
