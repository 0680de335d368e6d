"""A server's parts, wired together over its folder, and the chores that keep them going."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from anyio.to_thread import current_default_thread_limiter

from burnish.dashboard.local import LocalSite
from burnish.hosting.pool import Pool
from burnish.runs.locks import try_lock
from burnish.server.database import Database
from burnish.server.deployments import Deployments
from burnish.server.environments import Environments
from burnish.server.files import Files
from burnish.server.jobs.intake import Intake
from burnish.server.jobs.queue import Queue
from burnish.server.jobs.scheduler import TICK_SECONDS, Scheduler
from burnish.server.jobs.table import MAX_WAITING, JobTable
from burnish.server.keys import Keys
from burnish.server.owners import Owners
from burnish.server.runs import TeamSite
from burnish.server.settings import Settings
from burnish.serving.address import ServerError

DATABASE_FILE = "server.sqlite"
_JOBS_KEPT, _EXPORTS_KEPT = timedelta(days=7), timedelta(hours=6)
_RELOAD_SECONDS, _TIDY_SECONDS, _AFTER_A_FAULT_SECONDS = 5, 3600, 5
_THREADS = 2 * MAX_WAITING  # every request needs one, and a cancel holds it until its job has saved


class Team:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings, self.keys, owners = settings, Keys(database), Owners(database)
        self.files = Files(settings.data / "files", settings.max_upload_bytes)
        self.environments = Environments(database, self.files)
        table = JobTable(database, owners, settings.data / "jobs")
        intake = Intake(settings, self.files, self.environments, owners)
        self.queue = Queue(intake, table, Scheduler(table, settings))
        self._pool = Pool(settings.variables(), settings.max_models)
        self.site = TeamSite(LocalSite(self._pool), self.queue, owners)
        self.deployments = Deployments(database, owners, self._pool, settings.data / "deployments")

    @classmethod
    @contextmanager
    def opened(cls, settings: Settings) -> Iterator["Team"]:
        with ExitStack() as stack:
            try:
                _check_is_not_foreign(settings.data)
                settings.runs.mkdir(parents=True, exist_ok=True)
                settings.data.mkdir(0o700, parents=True, exist_ok=True)
                if not (lock := try_lock(settings.data / ".lock")):
                    cause = f"Another server is using {settings.data}."
                    raise ServerError(cause, mend="Stop it, or set BURNISH_RUNS to another folder.")
                stack.enter_context(lock)
                database = stack.enter_context(closing(Database(settings.data / DATABASE_FILE)))
                team = cls(settings, database)
            except OSError as error:
                cause = f"Cannot use the folder {error.filename}: {error.strerror}."
                raise ServerError(cause, mend="Check BURNISH_RUNS and --data.") from None
            yield team

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        current_default_thread_limiter().total_tokens = _THREADS
        chores = {
            partial(asyncio.to_thread, self.queue.scheduler.tick): TICK_SECONDS,
            partial(asyncio.to_thread, self.tidy): _TIDY_SECONDS,
            partial(self.deployments.keep_loaded): _RELOAD_SECONDS,
        }
        async with self._pool:
            tasks = [asyncio.create_task(_repeated(*chore)) for chore in chores.items()]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def tidy(self) -> None:
        """Removes old jobs, exports that nobody fetched, and files that nothing needs."""
        table, now = self.queue.table, datetime.now(UTC)
        for row in table.ended_before((now - _EXPORTS_KEPT).isoformat()):
            shutil.rmtree(row.folder.export, ignore_errors=True)
        for row in table.ended_before((now - _JOBS_KEPT).isoformat()):
            table.forget(row)
        needed = self.environments.digests()
        for row in table.everything():
            with suppress(OSError, ValueError):  # then it cannot be run either
                needed |= row.folder.ticket().digests()
        self.files.keep_only(needed)


def _check_is_not_foreign(data: Path) -> None:
    """The server removes from these folders whatever its database does not know."""
    for name in () if (data / DATABASE_FILE).exists() else ("files", "jobs", "deployments"):
        if any((data / name).glob("*")):
            cause = f"{data} has no {DATABASE_FILE}, and its {name} folder is not empty."
            raise ServerError(cause, mend="Choose another --data, or restore the database.")


async def _repeated(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except Exception:  # such as a full disk, which must not stop the queue for good
            logging.getLogger(__name__).exception(
                "The server failed at a chore. It will try again."
            )
            await asyncio.sleep(_AFTER_A_FAULT_SECONDS)
        await asyncio.sleep(seconds)
