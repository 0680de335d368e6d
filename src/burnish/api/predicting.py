"""`burnish.predict`."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from burnish.api.prediction.answering import answer_all
from burnish.api.prediction.output import PredictionFile, job_id
from burnish.api.prediction.rows import Asking, Rows
from burnish.api.trained import Trained, check_temperature, checked_compute
from burnish.blocking import interruptible, run_blocking
from burnish.config.schema import ComputeConfig
from burnish.display.progress import showing_progress
from burnish.errors import BurnishError, InputError, shorten, suggest
from burnish.redaction import protect, redact
from burnish.runs.folder import ADAPTER_CONFIG
from burnish.training.progress import Say

_PROGRESS_SECONDS = 5
_SETTABLE = ("compute.device", "compute.dtype", "compute.kernel")


class Predictions(BaseModel):
    """A finished file of predictions. Its counts include what earlier commands wrote."""

    path: Path
    rows: int
    resumed: int  # rows that were already there
    errors: int
    first_error: str | None
    truncated: int
    warnings: list[str]


def predict(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    to: str | os.PathLike[str] | None = None,
    input_column: str | None = None,
    system: str | None = None,
    temperature: float = 0.0,
    max_tokens: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Predictions:
    """Write a trained model's reply to each row of a data file. The same call resumes.

    A row that cannot be asked gets an `error` in its record, and is counted in the result.

    Args:
        run: A run's name, `NAME/step-N`, or a run or adapter folder.
        file: Rows in any format that training reads. They need no answers.
        to: A .jsonl file. By default STEM.predictions.jsonl, in the current folder.
        input_column: By default the one that the run was trained on.
        system: The system message. By default the one that the run was trained with.
        temperature: 0 always picks the likeliest token.
        max_tokens: The longest reply. By default 256, or the run's limit if that is higher.
        seed: For a temperature above 0. By default 0.
        overrides: `compute.device`, `compute.dtype` or `compute.kernel`. By default the fastest.
        quiet: Print no progress.
    """
    check_temperature(temperature)
    if seed is not None and not temperature:
        raise InputError("--seed would be ignored.", mend="Remove it, or raise --temperature.")
    trained, inputs = Trained.find(run), Path(os.path.expanduser(file))  # noqa: PTH111
    max_tokens, path = trained.longest_reply(max_tokens), _output(inputs, to)
    wanted = _wanted(trained, overrides or {})
    protect(trained.config.secrets)
    rows = Rows.survey(inputs, _asking(trained, input_column, system))
    digest, warnings = rows.digest(), [*rows.notes, *_cautions(trained)]
    settings = [asdict(rows.asking), float(temperature), max_tokens, seed or 0, wanted.dtype]
    job = job_id(_identity(trained), digest, settings)

    async def answer_the_rest() -> None:
        created = trained.manifest().get("created")  # some templates write the date
        now = datetime.fromisoformat(created) if created else None
        with interruptible():
            player = trained.player(temperature, max_tokens, wanted, now, say)
        await answer_all(player, rows.after(out.rows), seed or 0, out, _teller(out, rows, say))

    with (
        showing_progress(None if quiet else sys.stderr) as say,
        PredictionFile.open(path, job) as out,
    ):
        resumed = out.rows
        for warning in warnings:
            say(f"warning: {warning}")
        if resumed < rows.count:
            say(f"{rows.count:,} row(s), of which {resumed:,} are done. Loading the model…")
            run_blocking(answer_the_rest())
            out.sync()
            if rows.digest() != digest:
                cause, mend = "The input changed while it was read.", f"Delete {path}, and repeat."
                raise BurnishError(cause, where=str(inputs), mend=mend)
    return Predictions(
        path=path.absolute(),
        rows=out.rows,
        resumed=resumed,
        errors=out.errors,
        first_error=redact(out.first_error),
        truncated=out.truncated,
        warnings=redact(warnings),
    )


def _output(inputs: Path, to: str | os.PathLike[str] | None) -> Path:
    path = Path(f"{inputs.stem}.predictions.jsonl" if to is None else os.path.expanduser(to))  # noqa: PTH111
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        cause, mend = "Predictions are written as JSON Lines.", "Name a file that ends in .jsonl."
        raise InputError(cause, where=f"--to {to}", mend=mend)
    return path


def _wanted(trained: Trained, overrides: Mapping[str, Any]) -> ComputeConfig:
    settings = trained.wanted.model_dump(exclude_unset=True)
    for key, value in overrides.items():
        if key not in _SETTABLE:
            cause = f"{shorten(key)} cannot be set for predictions."
            raise InputError(cause, where="--set", mend=suggest(key, _SETTABLE))
        settings[key.removeprefix("compute.")] = value
    return checked_compute(settings)


def _asking(trained: Trained, input_column: str | None, system: str | None) -> Asking:
    members = trained.config.members.values()

    def shared(param: str) -> str | None:
        first, *others = [member.params.get(param) for member in members] or [None]
        return first if isinstance(first, str) and all(one == first for one in others) else None

    sees = "vision_config" in trained.unchanged_source().read_json("config.json")
    systems = (trained.system, shared("system")) if system is None else (system, system)
    columns = (input_column or shared("input"), shared("output"))
    return Asking(*columns, *systems, "images" if sees else "text")


def _cautions(trained: Trained) -> Iterator[str]:
    if trained.manifest().get("turns", 1) > 1:
        yield "The run's episodes had several turns. Each row gets one, and no tool is run."
    if len({str(one.params.get("system")) for one in trained.config.members.values()}) > 1:
        yield "The run's environments had different system messages. --system chooses one."


def _identity(trained: Trained) -> list[object]:
    """All that a run contributes to a reply."""
    digests = []
    for name in (ADAPTER_CONFIG, "adapter_model.safetensors"):
        # Loading the adapter says what is wrong with it.
        with suppress(OSError), (trained.folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    config = trained.config
    drawing = config.train.model_dump(mode="json", include={"stop_sequences", "structured_outputs"})
    habits = (trained.written, config.thinking, config.image_processor, config.compute.quantization)
    return [digests, drawing, *habits]


def _teller(out: PredictionFile, rows: Rows, say: Say) -> Callable[[], None]:
    first, started = out.rows, time.monotonic()
    told = started

    def tell() -> None:
        nonlocal told
        if (now := time.monotonic()) - told > _PROGRESS_SECONDS:
            told = now
            out.sync()
            rate = (out.rows - first) / (now - started)
            say(f"{out.rows:,}/{rows.count:,} rows, {rate:,.1f} a second, {out.errors:,} error(s)")

    return tell
