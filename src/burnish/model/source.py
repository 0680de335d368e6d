"""Finds a model's files, in a folder or on the Hugging Face Hub, pinned to one commit."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from burnish.config.text import missing_file
from burnish.errors import InputError, shorten

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
]
# These count towards a folder's digest only where they are used, so stored digests stay true.
_VISION_FILES = ["chat_template.json", "*processor_config.json"]
_CODE_FILES = ["*.py", "*.model", "*.tiktoken"]  # with what a tokenizer's own code reads


@dataclass(frozen=True)
class ModelSource:
    id: str  # a hub id, or a folder's absolute path
    folder: Path
    commit: str | None = None
    trusted: bool = False  # whether the model's own code may be run

    @classmethod
    def find(
        cls, model: str, revision: str | None = None, root: Path = Path(), trusted: bool = False
    ) -> "ModelSource":
        """Fetches the config and the tokenizer only: weights wait until the checks have passed."""
        path = root / os.path.expanduser(model)  # noqa: PTH111 (it leaves an unknown ~user alone)
        if os.path.isdir(path):  # noqa: PTH112 (false, not an error, for a name that is too long)
            if revision:
                raise InputError(
                    "A model in a folder has no revisions.", key="revision", mend="Remove the key."
                )
            return cls(str(path.resolve()), path.resolve(), None, trusted)
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise missing_file(path, "model folder", key="model")
        files = _SMALL_FILES + _VISION_FILES + (_CODE_FILES if trusted else [])
        folder = _download_as_served(model, revision, files)
        return cls(model, folder, folder.name, trusted)

    def read_json(self, name: str) -> dict[str, Any]:
        """A file of the model, or nothing if it has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"The model's {name} is damaged: {shorten(error)}.",
                where=str(path),
                mend="Download or save the model again.",
            ) from None

    def stop_ids(self) -> set[int]:
        """The end-of-sequence ids that the model lists. Those in config.json may be stale."""
        config = self.read_json("config.json")
        for settings in (
            self.read_json("generation_config.json"),
            config,
            config.get("text_config"),
        ):
            if isinstance(settings, dict) and (listed := settings.get("eos_token_id")) is not None:
                return set(listed) if isinstance(listed, list) else {listed}
        return set()

    def weight_files(self, on_progress: Callable[[], None] = lambda: None) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {})
        names = sorted(set(shards.values())) or ["model.safetensors"]
        paths = [self.folder / name for name in names]
        if self.commit and not all(path.exists() for path in paths):
            _download(self.id, self.commit, names, _reporting_to(on_progress))
        for path in paths:
            if not path.exists():
                raise InputError(
                    f"The model {self.id} has no {path.name}.",
                    key="model",
                    mend="Burnish reads safetensors: save the model with save_pretrained().",
                )
        return paths

    def mismatch(self, reason: str) -> InputError:
        return InputError(
            f"The model's weights do not match its config.json: {reason}.",
            where=str(self.folder),
            mend="Download or save the model again, or choose another.",
        )

    def has_weights(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    def stamp(self) -> str:
        """Changes whenever `digest` may have, and costs nothing."""
        stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self._own()]
        return hashlib.sha256(json.dumps(stats).encode()).hexdigest()

    def digest(self) -> str:
        """Of the hub's commit, or of a folder's files."""
        digest = hashlib.sha256(f"{self.id}@{self.commit}".encode() if self.commit else b"")
        for path in self._own():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _own(self) -> list[Path]:
        """The files that no commit vouches for."""
        if self.commit:
            return []
        patterns = _SMALL_FILES + (_CODE_FILES if self.trusted else [])
        if "vision_config" in self.read_json("config.json"):
            patterns += _VISION_FILES
        small = {file for pattern in patterns for file in self.folder.glob(pattern)}
        return sorted(file for file in [*small, *self.weight_files()] if file.is_file())


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _reporting_to(on_progress: Callable[[], None]) -> type[tqdm]:
    class Reporting(tqdm):
        def update(self, n: float | None = 1) -> None:
            if n:
                on_progress()
            super().update(n)

    return Reporting


def _download_as_served(model: str, revision: str | None, files: list[str]) -> Path:
    """At a file's commit, since a mirror's API can name one that it no longer has."""
    if not re.fullmatch("[0-9a-f]{40}", revision or ""):
        with suppress(Exception):  # the last line then uses the cache, or says what is wrong
            config = get_hf_file_metadata(hf_hub_url(model, "config.json", revision=revision))
            folder = _download(model, config.commit_hash or revision, files, _Silent)
            # This points the cache's revision at the commit, so it waits until that is whole.
            hf_hub_download(model, "config.json", revision=revision, tqdm_class=_Silent)
            return folder
    return _download(model, revision, files, _Silent)


def _download(model: str, revision: str | None, files: list[str], progress: type[tqdm]) -> Path:
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=files, tqdm_class=progress)
        )
    except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
        raise _explain(model, revision, error) from None


def _explain(model: str, revision: str | None, error: Exception) -> InputError:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        reason = error.__cause__
    else:
        reason = error
    if isinstance(reason, hub_errors.GatedRepoError):
        return InputError(
            f"The model {model} is gated, and this machine has no access to it.",
            key="model",
            mend=f"Accept its terms at https://huggingface.co/{model}, then run `hf auth login`.",
        )
    if isinstance(reason, hub_errors.RevisionNotFoundError):
        return InputError(
            f"The model {model} has no revision {revision!r}.",
            key="revision",
            mend="Name one of its branches, tags or commits.",
        )
    status = reason.response.status_code if isinstance(reason, hub_errors.HfHubHTTPError) else None
    if status in (401, 403, 404) or isinstance(reason, hub_errors.HFValidationError):
        return InputError(
            f"{shorten(model)!r} is neither a folder nor a model that the Hub will serve.",
            key="model",
            mend="Check the spelling (owner/name). For a private or gated model, `hf auth login`.",
        )
    return InputError(
        f"The model {model} is not in the cache and could not be downloaded: {shorten(reason)}",
        key="model",
        mend="Check the network, HF_HUB_OFFLINE and free disk space, or name a local model folder.",
    )
