"""Starts jobs in their turn. All that it knows is stored, so it may be killed at any moment."""

import json
import subprocess
import threading
import time
from collections.abc import Iterable

from burnish.client.wire import Failure
from burnish.launch.child import command_for
from burnish.launch.cores import thread_limit
from burnish.runs.folder import now
from burnish.server.jobs import program
from burnish.server.jobs.folder import Outcome
from burnish.server.jobs.table import JobTable, Row
from burnish.server.settings import Settings

LIGHT_AT_ONCE, MAX_STARTS = 2, 3
TICK_SECONDS = 0.1


class Scheduler:
    def __init__(self, table: JobTable, settings: Settings) -> None:
        self._table, self._settings = table, settings
        self._turn = threading.Lock()

    def tick(self) -> None:
        with self._turn:
            for row in (active := self._table.active()):
                if row.state != "queued" and not row.folder.is_claimed():
                    self._settle(row)
            if active:
                self._start_what_fits(self._table.active())

    def cancel(self, row: Row) -> Row:
        """Returns once it has ended."""
        with self._turn:
            if (row := self._table.find(row.id)).is_active:
                row.folder.ask_to_stop()
            if row.state == "queued" and not row.starts:  # or else its run may still be going
                self._table.end(row, "cancelled")
        while (row := self._table.find(row.id)).is_active:
            time.sleep(TICK_SECONDS)
        return row

    def _settle(self, row: Row) -> None:
        """Its process is gone. One that left no word was killed, and its work can be resumed."""
        if outcome := row.folder.outcome():
            self._table.end(row, outcome.state)
        elif row.state == "checking" and row.folder.is_asked_to_stop():
            self._table.end(row, "cancelled")
        elif row.state == "checking":
            self._table.update(row, state="queued", is_checked=True)
        elif row.starts < MAX_STARTS:
            self._table.update(row, state="queued")
        else:
            self._fail(row, f"The job's process was killed {row.starts} times.")

    def _start_what_fits(self, active: list[Row]) -> None:
        """Places are given strictly in order, so that a large job is not passed over for ever."""
        running = [row for row in active if row.state == "running"]
        used = {place for row in running for place in row.places}
        free = [place for place in range(self._settings.concurrency) if place not in used]
        free = free[: max(self._settings.concurrency - len(used), 0)]  # the limit may have fallen
        light = sum(row.state == "checking" for row in active) + sum(not r.places for r in running)
        is_blocked = False
        for row in (row for row in active if row.state != "running"):
            if row.starts and row.folder.is_asked_to_stop():
                self._start(row, "running", [])  # only to stop what it had begun
            elif row.slots > self._settings.concurrency and row.state == "queued":
                self._fail(row, "The server was restarted with less room than this job needs.")
            elif row.slots and row.slots <= len(free) and not is_blocked:
                if row.state != "checking":  # or else its places are kept for it
                    self._start(row, "running", free[: row.slots])
                del free[: row.slots]
            elif row.state == "checking":
                is_blocked = True
            else:
                is_blocked = is_blocked or row.slots > 0
                if light < LIGHT_AT_ONCE and not (row.slots and row.is_checked):
                    self._start(row, "checking" if row.slots else "running", [])
                    light += 1

    def _start(self, row: Row, state: str, places: list[int]) -> None:
        folder, is_check = row.folder, state == "checking"
        started = {} if is_check else {"started": now(), "starts": row.starts + 1, "is_checked": 1}
        try:
            if not (claim := folder.claim()):
                return
            with claim, folder.output.open("ab") as output:
                self._table.update(row, state=state, places=json.dumps(places), **started)
                process = subprocess.Popen(
                    command_for(program.__name__, claim.fileno()),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder.path,
                    env=self._variables(row, places) | ({program.CHECK: "1"} if is_check else {}),
                    pass_fds=[claim.fileno()],
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            self._fail(row, f"The server could not start the job: {error}.")
        else:
            threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie

    def _variables(self, row: Row, places: Iterable[int]) -> dict[str, str]:
        settings, own = self._settings, self._settings.variables()
        if row.is_local and (places := [*places]):
            if settings.gpus:
                own["CUDA_VISIBLE_DEVICES"] = ",".join(settings.gpus[place] for place in places)
            if threads := thread_limit(settings.concurrency):
                own.setdefault("OMP_NUM_THREADS", str(threads * len(places)))
        return own

    def _fail(self, row: Row, cause: str) -> None:
        try:
            error = Failure(cause=cause, mend="Try again, or tell an admin.")
            row.folder.end(Outcome(state="failed", error=error))
        finally:  # even with a full disk, or it would hold up the queue
            self._table.end(row, "failed")
