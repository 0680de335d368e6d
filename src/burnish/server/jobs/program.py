"""A job's process. It makes the calls that a local command would, and outlives the server."""

import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from dataclasses import fields
from hashlib import sha256
from pathlib import Path

from pydantic import BaseModel

from burnish import invocation
from burnish.client.wire import (
    EvalOrder,
    ExportOrder,
    Failure,
    ResumeOrder,
    SweepOrder,
    TrainOrder,
)
from burnish.display.text import write
from burnish.envs import published
from burnish.errors import BurnishError, RunError
from burnish.experiments.sweeps.stored import StoredSweep
from burnish.redaction import protect, redact
from burnish.runs.folder import RunFolder
from burnish.server.jobs.folder import JobFolder, Outcome, Ticket

CHECK = "BURNISH_ONLY_CHECK"
_LOOK_SECONDS, _STOP_SECONDS = 0.1, 600


def main(claim: int) -> None:
    os.set_inheritable(claim, False)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    invocation.hint_for_another_machine()
    folder, is_check = JobFolder(Path.cwd()), bool(os.environ.pop(CHECK, ""))
    os.environ.update(secrets := folder.secrets())
    protect(secrets)
    if outcome := _outcome(folder, ticket := folder.ticket(), is_check):
        folder.end(outcome)
    if not _needs_its_project(ticket):
        shutil.rmtree(folder.project(ticket), ignore_errors=True)
    sys.stdout.flush()
    os._exit(0)  # its place in the queue is free at once, whatever threads the user's code left


def _outcome(folder: JobFolder, ticket: Ticket, is_check: bool) -> Outcome | None:
    """None for a check that has passed."""
    try:
        try:
            _interrupt_when_asked(folder)
            entry = _lay_out(folder, ticket)
            result = _check(ticket, entry) if is_check else _carry_out(folder, ticket, entry)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return Outcome(state="done", result=result.model_dump(mode="json")) if result else None
    except KeyboardInterrupt:
        return _cancelled(ticket)
    except BurnishError as error:
        is_cancelled = folder.is_asked_to_stop()
        return _cancelled(ticket) if is_cancelled else _failed(error)
    except OSError as error:
        return _failed(RunError(f"The job failed on the server: {error}.", mend="Tell an admin."))
    except Exception:
        return _failed(RunError("The job crashed.", detail=traceback.format_exc()))


def _check(ticket: Ticket, entry: Path) -> BaseModel | None:
    """What needs no place in the queue, so that a broken reward is known before the wait."""
    from burnish.api import sweeping, training

    match order := ticket.order:
        case TrainOrder():
            return training.check_ahead(entry, order.name, order.skip_check, _say)
        case SweepOrder() if not order.skip_check:
            sweeping.check_ahead(entry, order.only, _say)
    return None


def _carry_out(folder: JobFolder, ticket: Ticket, entry: Path) -> BaseModel:
    from burnish.api import exporting, runs, sweeping, training

    match order := ticket.order:
        case TrainOrder():
            options = training.Options(order.dry_run, False, order.skip_check, order.launch)
            return training.carry_out(entry, order.name, {}, options, sys.stdout)
        case ResumeOrder():
            return runs.resume(RunFolder.named(order.run), False, order.launch, sys.stdout)
        case SweepOrder():
            assert ticket.sweep
            rest = (ticket.sweep.concurrency, order.skip_check)
            plan = sweeping.Options(order.only, order.launch, False, False, *rest)
            return sweeping.carry_out(entry, plan, sys.stdout)
        case EvalOrder():
            return _evaluate(order, entry)
        case ExportOrder():
            shutil.rmtree(folder.export, ignore_errors=True)  # of an earlier start
            return exporting.export(
                order.run, folder.export, format=order.format, dtype=order.dtype
            )


def _evaluate(order: EvalOrder, entry: Path) -> BaseModel:
    from burnish.api.evaluating import carry_out
    from burnish.experiments.evaluation.request import Request

    request = Request(**{one.name: getattr(order, one.name) for one in fields(Request)})
    target = None if order.environment else order.run or entry
    return carry_out(target, order.environment, order.params, order.overrides, request, sys.stdout)


def _lay_out(folder: JobFolder, ticket: Ticket) -> Path:
    """Writes the project afresh, goes to its config's folder, and gives its entry."""

    def fetch(digest: str, path: Path) -> None:
        shutil.copyfile(folder.data / "files" / digest, path)

    if not (project := getattr(ticket.order, "project", None)):
        return Path()
    shutil.rmtree(root := folder.project(ticket), ignore_errors=True)
    project.write(root, fetch)
    os.chdir(root / ticket.home)
    places = {}
    for id_, one in ticket.published.items():
        place = Path(published.FOLDER, sha256(id_.encode()).hexdigest()[:8], one.environment.name)
        one.bundle.write(place, fetch)
        places[id_] = str(place / (one.bundle.entry or ""))
        Path(published.INDEX_FILE).write_text(json.dumps(places))
    return Path(root, project.entry)


def _needs_its_project(ticket: Ticket) -> bool:
    """Whether a run or a sweep refers to its project. After a plan or a failed check none does."""
    match ticket.order:
        case TrainOrder():
            return RunFolder.named(ticket.name).exists()
        case SweepOrder():
            return StoredSweep.named(ticket.name).exists()
    return False


def _interrupt_when_asked(folder: JobFolder) -> None:
    def watch() -> None:
        while not folder.is_asked_to_stop():
            time.sleep(_LOOK_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(_STOP_SECONDS)
        folder.end(Outcome(state="cancelled"))
        os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if folder.is_asked_to_stop():
        raise KeyboardInterrupt
    threading.Thread(target=watch, daemon=True).start()


def _cancelled(ticket: Ticket) -> Outcome:
    """An interrupt does not stop work that was only being followed, as after a second start."""
    from burnish.api.sweep_launching import cancel_sweep
    from burnish.launch.stopping import stop_together
    from burnish.runs.submissions import is_going

    try:
        match order := ticket.order:
            case TrainOrder(dry_run=False) | ResumeOrder() if is_going(
                RunFolder.named(ticket.name)
            ):
                stop_together([RunFolder.named(ticket.name)])
            case SweepOrder() if order.launch and StoredSweep.named(ticket.name).exists():
                result = cancel_sweep(ticket.name).model_dump(mode="json")
                return Outcome(state="cancelled", result=result)
    except BurnishError as error:
        return _failed(error)
    return Outcome(state="cancelled")


def _failed(error: BurnishError) -> Outcome:
    return Outcome(state="failed", error=Failure.of(error))


def _say(line: str) -> None:
    write(redact(line), sys.stdout)
