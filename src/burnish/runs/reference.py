"""Finds what a user means by NAME, NAME/step-N, a run folder or an adapter folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import InputError, shorten, suggest
from burnish.invocation import command, from_here
from burnish.runs.checkpoints import Checkpoint, checkpoints
from burnish.runs.folder import ADAPTER_CONFIG, RunFolder, has_run, is_run_name, runs_root
from burnish.runs.submissions import open_submission


class UnknownRun(InputError):
    """Its own class, so that a command can say what else may have been meant."""


@dataclass(frozen=True)
class TrainedAdapter:
    folder: Path
    model: str
    revision: str | None
    run: RunFolder | None


def find_adapter(reference: str) -> TrainedAdapter:
    folder = _adapter_folder(reference)
    config = RunFolder(folder).read(ADAPTER_CONFIG)
    config = config if isinstance(config, dict) else {}
    model, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (model and isinstance(model, str) and isinstance(revision, str | None)):
        raise InputError(
            "The adapter does not say which model it belongs to.",
            where=str(folder / ADAPTER_CONFIG),
            mend="Set base_model_name_or_path there, and any revision, as text.",
        )
    owners = map(RunFolder, folder.resolve().parents[:2])
    run = next((owner for owner in owners if owner.exists()), None)
    return TrainedAdapter(folder, model, revision, run)


def is_name(reference: str, with_step: bool = False) -> bool:
    """Whether it is NAME, or else NAME/step-N, and so no path."""
    return is_run_name(re.sub(r"/step-\d{1,10}\Z", "", reference) if with_step else reference)


def check_is_name(reference: str, with_step: bool = False) -> str:
    """For what comes over a network, which may lead only to a run in the runs folder."""
    if not run_by_name(reference, with_step):
        raise _unknown(reference, "run")
    return reference


def run_by_name(reference: str, with_step: bool = False) -> RunFolder | None:
    """None for a path, even that of a run."""
    name = reference.partition("/")[0]
    return RunFolder.named(name) if is_name(reference, with_step) and has_run(name) else None


def find_run(reference: str) -> RunFolder:
    run = _run_called(reference)
    if run is None:
        raise _unknown(reference, "run")
    run.manifest()
    return run


def owner_of(reference: str) -> RunFolder | None:
    """The run that a reference to an adapter or a checkpoint leads into, whatever it has yet."""
    name = re.sub(r"(/adapter|(/checkpoints)?/step-\d+)/?$", "", reference)
    return _run_called(reference) or _run_called(name)


def reference_to(path: Path) -> str:
    """For a hint: a run's name, unless that would lead to another run or to none."""
    if (runs_root() / path.name).resolve() == path.resolve():
        return path.name
    return os.path.join(".", from_here(path.absolute()))  # noqa: PTH118 (it keeps the dot)


def all_runs() -> list[RunFolder]:
    try:
        names = sorted(entry.name for entry in os.scandir(runs_root()))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        cause = f"Cannot read the runs folder: {error.strerror}."
        raise InputError(cause, where=str(runs_root()), mend="Check BURNISH_RUNS.") from None
    runs = (RunFolder.named(name) for name in names if is_run_name(name))
    return [run for run in runs if run.exists()]


def _run_called(name: str) -> RunFolder | None:
    candidates = [RunFolder.named(name)] if is_run_name(name) else []
    # Not "", "." or "..": a script's empty variable must not name the folder that it is in.
    candidates += [RunFolder(Path(name))] if Path(name).name not in ("", "..") else []
    return next((run for run in candidates if run.exists()), None)


def _unknown(reference: str, kind: str) -> UnknownRun:
    names = [run.name for run in all_runs()]
    name = reference.partition("/step-")[0]
    return UnknownRun(
        f"There is no {kind} {shorten(reference)!r}.",
        where=str(runs_root()),
        mend=shorten(suggest(name, names), 200) if names else "Train one, or set BURNISH_RUNS.",
    )


def _adapter_folder(reference: str) -> Path:
    at_step = re.fullmatch(r"(.+)/step-(\d{1,10})/?", reference)
    name, step = (at_step[1], int(at_step[2])) if at_step else (reference, None)
    run = _run_called(name)
    if run is None:
        if (Path(reference) / ADAPTER_CONFIG).is_file():
            return Path(reference)
        raise _unknown(reference, "run or adapter")
    run.manifest()
    folder = run.adapter if step is None else Checkpoint(run, step).path
    if (submission := open_submission(run)) and (step is None or not folder.is_dir()):
        raise InputError(  # an adapter that is here may be that of an earlier job
            f"The run {name!r} was last seen going on {submission.settings.kind}.",
            where=str(run.path),
            mend=f"Its results are here once `{command('runs', 'status', reference_to(run.path))}` "
            "shows that it is done.",
        )
    if not folder.is_dir():
        saved = [f"{name}/step-{one.step}" for one in checkpoints(run)[-5:]]
        raise InputError(
            f"The run {name!r} has no " + ("adapter yet." if step is None else f"step {step}."),
            where=str(run.path),
            mend=f"Use a checkpoint: {', '.join(saved)}." if saved else "Let it finish training.",
        )
    if step is not None and not Checkpoint(run, step).is_whole():
        cause = "The checkpoint does not match its checksums."
        raise InputError(cause, where=str(folder), mend="Use another.")
    return folder
