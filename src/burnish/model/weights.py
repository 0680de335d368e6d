"""Reads a model's safetensors files, and accounts for every tensor in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from burnish.errors import InputError, shorten
from burnish.model.source import ModelSource


class Weights:
    """Hands out each tensor once, and reads it only then."""

    def __init__(
        self,
        source: ModelSource,
        shapes_only: bool = False,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """With `shapes_only` the tensors are empty, so that a model can be checked at no cost."""
        self._mismatch, self._shapes_only = source.mismatch, shapes_only
        self._on_progress = on_progress
        self._files: dict[str, Path] = {}
        for path in source.weight_files(on_progress):
            with _open(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise self._mismatch(f"they lack {name}")
        self._on_progress()
        with _open(self._files.pop(name)) as file:
            mapped: Tensor = file.get_tensor(name)
            # A copy, so that the file's pages are not counted against the process for good.
            tensor = mapped.to("meta") if self._shapes_only else mapped.clone()
        if tensor.shape != shape:
            raise self._mismatch(f"{name} has shape {tuple(tensor.shape)}, not {shape}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise self._mismatch(f"{name} is quantised ({tensor.dtype})")
        return tensor

    def check_all_taken(self) -> None:
        # Old checkpoints store the rotary frequencies, which the config determines.
        left = [name for name in self._files if not name.endswith("rotary_emb.inv_freq")]
        if left:
            raise self._mismatch(f"the decoder has no use for {left[0]}")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"A weight file is damaged: {shorten(error)}.",
            where=str(path),
            mend="Delete it, and download or save the model again.",
        ) from None
