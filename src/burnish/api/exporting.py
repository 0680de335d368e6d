"""`burnish.export`."""

import importlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from jinja2 import TemplateError

from burnish.api.trained import Trained
from burnish.blocking import interruptible
from burnish.client.login import Login, holding
from burnish.display.progress import showing_progress
from burnish.errors import InputError, shorten, suggest
from burnish.exporting.card import CARD_FILE, Card
from burnish.exporting.destination import check_room, checked_destination, filling
from burnish.exporting.hub import Repository
from burnish.exporting.result import GGUF_FILE, Dtype, Export, Format, Rounding
from burnish.templates.choosing import TEMPLATE_FILE
from burnish.training.progress import Say

if TYPE_CHECKING:
    from burnish.exporting.gguf_file import GgufModel
    from burnish.model.source import ModelSource

Place = str | os.PathLike[str]

_NOTABLE_ROUNDING = 0.01


def export(
    run: Place,
    to: Place,
    *,
    format: Format = "peft",
    dtype: Dtype | None = None,
    upload: str | None = None,
    public: bool = False,
    quiet: bool = False,
) -> Export:
    """Write a trained adapter, with a model card, in a form that other tools load.

    Args:
        run: A run's name, `NAME/step-N`, or a run or adapter folder.
        to: A new or empty folder.
        format: "peft" is the adapter. "merged" is a whole model for transformers, and "gguf" one
            for llama.cpp.
        dtype: Of a whole model's weights. The default, "float32", keeps all of the update.
        upload: A new or empty repository on the Hugging Face Hub, as OWNER/NAME.
        public: Let anyone see that repository.
        quiet: Print no progress.
    """
    _check_options(format, dtype, upload, public)
    repository = None if upload is None else Repository(upload, public)
    with showing_progress(None if quiet else sys.stderr) as say:
        if login := holding(run):
            result = _fetched(login, str(run), to, format, dtype, repository, say)
        else:
            result = _made(run, to, format, dtype, repository, say)
        if repository:
            say(f"Uploading to {upload}, which is {'public' if public else 'private'}…")
            result.url = repository.upload(result.path)
    return result


def _made(
    run: Place, to: Place, format: Format, dtype: Dtype | None, hub: Repository | None, say: Say
) -> Export:
    _check_packages(format)
    trained, path = Trained.find(run), checked_destination(to)
    source = trained.unchanged_source()
    if hub:
        _check_upload(hub, format, None if source.commit else source.id)
    with interruptible():
        exporter = _Exporter(trained, source, say)
    return exporter.write(path, format, None if format == "peft" else dtype or "float32")


def _fetched(
    login: Login,
    run: str,
    to: Place,
    format: Format,
    dtype: Dtype | None,
    hub: Repository | None,
    say: Say,
) -> Export:
    """An upload then starts from here, with this user's token."""
    from burnish.api.remote.results import export as export_there
    from burnish.api.runs import Run

    path = checked_destination(to)
    if hub:
        model = Run(run.partition("/")[0]).status().model or ""
        _check_upload(hub, format, model if model.startswith("/") else None)
    return export_there(login, run, path, format, dtype, say)


def _check_upload(hub: Repository, format: Format, base_folder: str | None) -> None:
    if format == "peft" and base_folder:
        raise InputError(
            "The adapter's base is a local folder, whose path would be uploaded with it.",
            where=base_folder,
            mend="Upload it with --format merged, or train on the base model's Hub id.",
        )
    hub.check()


def _check_options(format: str, dtype: str | None, upload: str | None, public: bool) -> None:
    for option, value, known in ("format", format, Format), ("dtype", dtype or "float32", Dtype):
        if value not in get_args(known):
            cause = f"There is no {option} {shorten(value)!r}."
            raise InputError(cause, where=f"--{option}", mend=suggest(str(value), get_args(known)))
    if dtype and format == "peft":
        cause = "--dtype would be ignored, because an adapter is copied as it is."
        raise InputError(cause, mend="Remove it, or add --format merged or --format gguf.")
    if public and upload is None:
        raise InputError(
            "--public would be ignored.", mend="Remove it, or add --upload OWNER/NAME."
        )


def _check_packages(format: Format) -> None:
    if format == "gguf":
        try:
            importlib.import_module("gguf")
        except ImportError as error:
            cause = f"GGUF needs the gguf package, which did not load ({shorten(error)})."
            raise InputError(cause, mend="Install it: pip install 'burnish[gguf]'") from None


class _Exporter:
    """Checks all that it can before it reads or fetches the base model's weights."""

    def __init__(self, trained: Trained, source: "ModelSource", say: Say) -> None:
        import torch

        from burnish.model.blueprint import Blueprint
        from burnish.model.lora import Adapter

        self._trained, self._source, self._say = trained, source, say
        self._model = Blueprint.read(source, trained.wanted)
        self._adapter = Adapter.load(trained.folder, self._model.adapted(None), torch.device("cpu"))
        self._template = trained.template(source)
        about = (trained.config, source, trained.system, self._template)
        self._card = Card(trained.folder, trained.run, *about)

    def write(self, path: Path, format: Format, dtype: Dtype | None) -> Export:
        warnings, gguf, rounding = list(self._warnings(format)), None, None
        if format == "gguf":
            from burnish.exporting.gguf_file import GgufModel

            gguf = GgufModel.of(self._source, self._template, self._trained.written)
            warnings += gguf.warnings()
        numbers = sum(weight.numel() for weight in self._adapter.weights.values())
        numbers = self._model.shape.parameters if dtype else numbers
        check_room(path, numbers * (4 if dtype in (None, "float32") else 2))
        with filling(path) as folder, interruptible():
            if dtype:
                rounding = self._merge(folder, dtype, gguf)
            else:
                self._copy_adapter(folder)
            if rounding and dtype != "float32" and rounding.error > _NOTABLE_ROUNDING:
                warnings.append(f"Rounding to {dtype} may change replies. float32 would not.")
            files = sorted([CARD_FILE, *(file.name for file in folder.iterdir())])
            result = Export(
                path=path,
                format=format,
                files=files,
                bytes=0,
                dtype=dtype,
                rounding=rounding,
                warnings=warnings,
            )
            text = self._card.text(result)
            (folder / CARD_FILE).write_text(text, encoding="utf-8", errors="replace")
            result.bytes = sum(file.stat().st_size for file in folder.iterdir())
        return result

    def _copy_adapter(self, folder: Path) -> None:
        from burnish.model.lora import CONFIG_FILE, WEIGHTS_FILE

        for name in (CONFIG_FILE, WEIGHTS_FILE):
            shutil.copyfile(self._trained.folder / name, folder / name)
        if written := self._trained.written:
            (folder / TEMPLATE_FILE).write_text(written, encoding="utf-8")

    def _merge(self, folder: Path, dtype: Dtype, gguf: "GgufModel | None") -> Rounding:
        from burnish.exporting.merged import write_settings, write_weights
        from burnish.exporting.merging import MergedWeights

        self._say(f"Merging into {self._source.id}, in {dtype}…")
        weights = MergedWeights(self._model, self._adapter, dtype, _by_tenths(self._say))
        if gguf:
            gguf.write(weights, folder / GGUF_FILE, self._card.name)
        else:
            own = (self._trained.written, self._trained.config.image_processor)
            write_settings(self._source, folder, dtype, self._template.stop_ids, *own)
            write_weights(weights, folder)
        return weights.rounding()

    def _warnings(self, format: Format) -> Iterator[str]:
        if bits := self._model.quantization:
            trained = f"The adapter was trained on a base quantised to {bits}"
            if format == "peft":
                yield f"{trained}, and may reply otherwise on the full weights."
            else:
                yield f"{trained}, so it is merged into those rounded weights, not the full ones."
        if opening := self._unwritten_opening():
            yield f"Burnish began each reply with {opening!r}. The template does not, so add it."

    def _unwritten_opening(self) -> str:
        """Where a template has no switch for thinking, Burnish opens or closes it itself."""
        from burnish.templates.rendering import GREETING

        thinking, template = self._trained.config.thinking, self._template
        if thinking is None or not (self._trained.written or template.tokenizer.chat_template):
            return ""
        options = {"chat_template": self._trained.written, "enable_thinking": thinking}
        with suppress(TemplateError, TypeError, ValueError):  # it may take only a message's parts
            plain = template.tokenizer.apply_chat_template(
                [GREETING], add_generation_prompt=True, tokenize=False, **options
            )
            return template.prompt([GREETING]).text.partition(plain)[2]
        return ""


def _by_tenths(say: Say) -> Callable[[float], None]:
    told = 0

    def on_progress(share: float) -> None:
        nonlocal told
        if int(10 * share) > told:
            told = int(10 * share)
            say(f"{10 * told}% merged")

    return on_progress
