"""A model's stored tensors with an adapter added, one at a time."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from burnish.errors import InputError
from burnish.exporting.result import Rounding
from burnish.model.blueprint import Blueprint
from burnish.model.general.building import build_empty
from burnish.model.lora import Adapter
from burnish.model.quantisation import Quantised


@dataclass(frozen=True)
class _Layer:
    name: str  # as the adapter knows it
    is_transposed: bool = False  # GPT-2 stores (inputs, outputs)


class MergedWeights:
    """Sums are taken in float32, and rounded once. Vectors are small, and stay in float32."""

    def __init__(
        self, model: Blueprint, adapter: Adapter, dtype: str, on_progress: Callable[[float], None]
    ) -> None:
        model.check_weights()
        self._quantization, self._adapter = model.quantization, adapter
        self._dtype, self._on_progress = dtype, on_progress
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in model.source.weight_files():
            with safe_open(path, framework="pt") as file:
                names = [name for name in file.keys() if not name.endswith("rotary_emb.inv_freq")]  # noqa: SIM118
                self._files |= dict.fromkeys(names, path)
                self.shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        self._layers = _stored_layers(model, self.shapes)
        changed = model.shape.linear_shapes if model.quantization else adapter.layers
        for layer in sorted({*changed} - {layer.name for layer in self._layers.values()}):
            raise InputError(
                f"The model's files do not hold {layer} as a tensor of its own to merge into.",
                where=model.source.id,
                mend="Export it as peft, and merge that with PEFT's merge_and_unload().",
            )
        self._update_squares = self._error_squares = 0.0
        self._updated = self._lost = 0

    def dtype_of(self, name: str) -> torch.dtype:
        narrow: torch.dtype = getattr(torch, self._dtype)
        return narrow if len(self.shapes[name]) > 1 else torch.float32

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        done, total = 0, sum(map(math.prod, self.shapes.values()))
        for name, path in self._files.items():
            with safe_open(path, framework="pt") as file:  # closed, so that its pages are let go
                stored = file.get_tensor(name)
                tensor = self._merged(name, stored) if stored.is_floating_point() else stored
                tensor = tensor.clone() if tensor is stored else tensor.contiguous()
            done += tensor.numel()
            self._on_progress(done / total)
            yield name, tensor

    def rounding(self) -> Rounding:
        """Of the tensors that have been read."""
        error = math.sqrt(self._error_squares / self._update_squares) if self._update_squares else 0
        return Rounding(error=error, lost=self._lost / max(self._updated, 1))

    def _merged(self, name: str, stored: Tensor) -> Tensor:
        dtype = self.dtype_of(name)
        if layer := self._layers.get(name):
            weight = self._adapted(layer.name, stored.T if layer.is_transposed else stored, dtype)
            merged = weight.T if layer.is_transposed else weight
        else:
            merged = stored.to(dtype)
        if dtype == torch.float16 and merged.isinf().any() and not stored.isinf().any():
            cause = f"{name} has values too large for float16."
            raise InputError(cause, where="--dtype", mend="Use bfloat16 or float32.")
        return merged

    def _adapted(self, layer: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
        base = stored.float()
        if self._quantization:  # the adapter has learned to work with the rounded weights
            base = Quantised.of(self._quantization, base).weight(torch.float32)
        if not (factors := self._adapter.factors(layer)):
            return base.to(dtype, copy=True)
        update = factors[1] @ factors[0]
        merged = (base + update).to(dtype)
        is_updated = update != 0
        self._update_squares += float(update.norm()) ** 2
        self._error_squares += float((merged.float() - base).sub_(update).norm()) ** 2
        self._updated += int(is_updated.count_nonzero())
        self._lost += int((is_updated & (merged == base.to(dtype))).count_nonzero())
        return merged


def _stored_layers(model: Blueprint, stored: Collection[str]) -> dict[str, _Layer]:
    """The linear layer that each stored weight becomes, where loading only renames it."""
    if model.backend == "tuned":
        return {f"{name}.weight": _Layer(name) for name in model.shape.linear_shapes}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    empty = build_empty(model.source)
    known, steps = empty.state_dict(), get_model_conversion_mapping(empty)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    layers = {}
    for name in stored:
        key, is_converted = rename_source_key(
            name, renamings, converters, empty.base_model_prefix, known
        )
        if key not in known and name in known:
            key, is_converted = name, None
        if (layer := key.removesuffix(".weight")) in model.shape.linear_shapes and not is_converted:
            layers[name] = _Layer(
                layer, not isinstance(empty.get_submodule(layer), torch.nn.Linear)
            )
    return layers
