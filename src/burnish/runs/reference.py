"""Finds the adapter that a user means by NAME, NAME/step-N, a run folder or an adapter folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import InputError, shorten, suggest
from burnish.runs.folder import RunFolder, is_run_name, runs_root

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class TrainedAdapter:
    folder: Path
    model: str
    revision: str | None
    run: RunFolder | None


def find_adapter(reference: str) -> TrainedAdapter:
    folder = _adapter_folder(reference)
    config = RunFolder(folder).read(_ADAPTER_CONFIG)
    if not isinstance(config, dict) or not config.get("base_model_name_or_path"):
        raise InputError(
            "The adapter does not say which model it belongs to.",
            where=str(folder / _ADAPTER_CONFIG),
            mend="Set base_model_name_or_path there.",
        )
    owners = map(RunFolder, folder.resolve().parents[:2])
    run = next((owner for owner in owners if owner.exists()), None)
    return TrainedAdapter(folder, config["base_model_name_or_path"], config.get("revision"), run)


def _adapter_folder(reference: str) -> Path:
    at_step = re.fullmatch(r"(.+)/step-(\d{1,10})/?", reference)
    name, step = (at_step[1], int(at_step[2])) if at_step else (reference, None)
    candidates = [RunFolder.named(name)] if is_run_name(name) else []
    run = next((run for run in [*candidates, RunFolder(Path(name))] if run.exists()), None)
    if run is None:
        if (Path(reference) / _ADAPTER_CONFIG).is_file():
            return Path(reference)
        names = [path.parent.name for path in runs_root().glob("*/run.json")]
        raise InputError(
            f"There is no run or adapter {shorten(reference)!r}.",
            where=str(runs_root()),
            mend=shorten(suggest(name, names), 200) if names else "Train one, or set BURNISH_RUNS.",
        )
    folder = run.adapter if step is None else run.checkpoint(step)
    if not folder.is_dir():
        saved = [f"{name}/step-{number}" for number in run.checkpoint_steps()[-5:]]
        raise InputError(
            f"The run {name!r} has no " + ("adapter yet." if step is None else f"step {step}."),
            where=str(run.path),
            mend=f"Use a checkpoint: {', '.join(saved)}." if saved else "Let it finish training.",
        )
    return folder
