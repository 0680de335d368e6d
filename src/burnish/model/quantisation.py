"""Frozen weights held in 8 or 4 bits. Only weights are rounded, so rows never affect each other."""

import ctypes
import importlib
import logging
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.errors import InputError, shorten
from burnish.model.hub_kernels import without_hub_kernels
from burnish.model.kernels import Plain

_BITS = {"8bit": 8, "4bit": 4}
_BLOCK = 64  # neighbours in a row, which share a float32 scale
_WEIGHTS_AT_ONCE = 2**20  # quantising makes several float32 copies of what it is given


def check_available() -> None:
    _bitsandbytes()


def bytes_per_weight(quantization: str) -> float:
    return _BITS[quantization] / 8 + 4 / _BLOCK


@dataclass(frozen=True, eq=False)
class Quantised:
    """A `Kernel` that unpacks its weight for each product, and lets it go at once."""

    quantization: str
    codes: Tensor  # [outputs, bytes]: NF4, or evenly spaced levels in 8 bits
    scales: Tensor  # one for each block
    inputs: int
    bias: Tensor | None

    @classmethod
    def of(cls, quantization: str, weight: Tensor, bias: Tensor | None = None) -> "Quantised":
        outputs, inputs = weight.shape
        blocks = -(-inputs // _BLOCK)
        codes = weight.new_empty(
            outputs, blocks * _BLOCK * _BITS[quantization] // 8, dtype=torch.uint8
        )
        scales = weight.new_empty(outputs, blocks, dtype=torch.float32)
        step = max(1, _WEIGHTS_AT_ONCE // inputs)
        for start in range(0, outputs, step):
            rows = slice(start, start + step)
            padded = functional.pad(weight[rows].float(), (0, -inputs % _BLOCK)).contiguous()
            if quantization == "4bit":
                packed, state = _bitsandbytes().quantize_4bit(
                    padded, blocksize=_BLOCK, quant_type="nf4"
                )
            else:
                levels = _even_levels(weight.device)
                packed, state = _bitsandbytes().quantize_blockwise(padded, levels, blocksize=_BLOCK)
            codes[rows], scales[rows] = packed.view(len(padded), -1), state.absmax.view(-1, blocks)
        _return_freed_memory()
        return cls(quantization, codes, scales, inputs, bias)

    def weight(self, dtype: torch.dtype) -> Tensor:
        library = _bitsandbytes()
        shape = torch.Size([len(self.codes), self.scales.shape[1] * _BLOCK])
        state = library.QuantState(self.scales.view(-1), shape, blocksize=_BLOCK, dtype=dtype)
        if self.quantization == "4bit":
            state.quant_type = "nf4"
            padded = library.dequantize_4bit(self.codes.view(-1, 1), state)
        else:
            state.code = _even_levels(self.codes.device)
            padded = library.dequantize_blockwise(self.codes, state)
        return cast(Tensor, padded[:, : self.inputs])

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return Plain(self.weight(x.dtype), self.bias).forward(x, addend)

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        return Plain(self.weight(grad.dtype)).backward(grad, addend)


class QuantisedLinear(nn.Linear):
    """The same kernel as a layer of a transformers model. PEFT wraps it as any `nn.Linear`."""

    codes: Tensor
    scale_bits: Tensor
    like_weight: Tensor

    def __init__(self, quantization: str, weight: Tensor, bias: Tensor | None) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a full weight
        kernel = Quantised.of(quantization, weight)
        self.quantization = quantization
        self.out_features, self.in_features = weight.shape
        self.register_buffer("codes", kernel.codes)
        # As integers, so that casting the model does not round the scales.
        self.register_buffer("scale_bits", kernel.scales.view(torch.int32))
        self.register_buffer("like_weight", weight.new_empty(0), persistent=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, False))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A new copy each time, for code that reads a layer's weight or its dtype."""
        return self._kernel().weight(self.like_weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows: Tensor = _Frozen.apply(x.reshape(-1, self.in_features), self._kernel())
        return rows.view(*x.shape[:-1], self.out_features)

    def _kernel(self) -> Quantised:
        scales = self.scale_bits.view(torch.float32)
        return Quantised(self.quantization, self.codes, scales, self.in_features, self.bias)


class _Frozen(torch.autograd.Function):
    """Keeps no tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Quantised) -> Tensor:
        ctx.kernel = kernel
        return kernel.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.kernel.backward(grad), None


def quantise_linears(
    module: nn.Module, names: Iterable[str], quantization: str, device: torch.device
) -> None:
    """Replaces these `nn.Linear` or `Conv1D` layers. Only one is ever on `device` in full."""
    for name in list(names):
        layer = module.get_submodule(name)
        weight = layer.get_parameter("weight").detach().to(device)
        bias = None if layer.bias is None else layer.get_parameter("bias").detach().to(device)
        weight = weight if isinstance(layer, nn.Linear) else weight.T
        module.set_submodule(
            name, QuantisedLinear(quantization, weight, bias).train(layer.training)
        )


def _return_freed_memory() -> None:
    """Full weights leave holes between the packed ones, which glibc would keep for good."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@cache
def _even_levels(device: torch.device) -> Tensor:
    """They suit weights better than the library's default, which is made for optimiser states."""
    levels: Tensor = _bitsandbytes().create_linear_map()
    return levels.to(device)


@cache
def _bitsandbytes() -> ModuleType:
    # On CPUs with bfloat16, its import uses `kernels` to download and run code from the hub, or
    # warns that it cannot. That code is for a product that we never call.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        with without_hub_kernels():
            return importlib.import_module("bitsandbytes.functional")
    except ImportError as error:
        raise InputError(
            f"A quantised model needs bitsandbytes, which did not load ({shorten(error)}).",
            key="compute.quantization",
            mend="Install it: pip install 'burnish[quantization]'",
        ) from None
