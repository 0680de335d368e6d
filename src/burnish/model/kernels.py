"""Products with a frozen weight. The only file that touches torch's private oneDNN operators."""

from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

_EXACT_LOGITS = 16


class Kernel(Protocol):
    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + addend`. The sum is rounded once, so a small addend survives."""

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        """`grad @ weight + addend`."""


class DenseKernel(Kernel, Protocol):
    """One that holds the weight as it is given."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None: ...

    @staticmethod
    def runs_on(device: torch.device, dtype: torch.dtype) -> bool: ...


class Plain:
    """torch's own matrix product, on any device."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias

    @staticmethod
    def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
        try:
            ones = torch.ones(2, 2, device=device, dtype=dtype)
            return bool((ones @ ones).isfinite().all())
        except (RuntimeError, TypeError):
            return False

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        if addend is None:
            return functional.linear(x, self._weight, self._bias)
        return torch.addmm(addend if self._bias is None else addend + self._bias, x, self._weight.T)

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        return grad @ self._weight if addend is None else torch.addmm(addend, grad, self._weight)


class OneDnn:
    """The weight packed once for the CPU's vector units, and again, transposed, for gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._packed, self._bias = _pack(weight), bias
        self._packed_transpose: Tensor | None = None

    @staticmethod
    def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
        if device.type != "cpu":
            return False
        try:
            ones = torch.ones(4, 4, dtype=dtype)
            return bool((OneDnn(ones).backward(ones, ones) == 5).all())
        except (AttributeError, RuntimeError):
            return False

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return _product(x, self._packed, self._bias, addend)

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        if self._packed_transpose is None:  # a model that only samples never pays for it
            self._packed_transpose = _pack(self._packed.to_dense().T.contiguous())
        return _product(grad, self._packed_transpose, None, addend)


class ExactAtTheTop:
    """A head whose largest logits are taken again in float32.

    bfloat16 rounds a logit of 20 to an eighth, which would double the logprob mismatch.
    """

    def __init__(self, head: Kernel, weight: Tensor) -> None:
        self._head, self._weight = head, weight

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        assert addend is None, "the head has no adapter"
        logits = self._head.forward(x)
        top = logits.topk(min(_EXACT_LOGITS, len(self._weight)), sorted=False).indices
        exact = functional.embedding(top, self._weight).float() @ x.float()[:, :, None]
        return logits.float().scatter_(1, top, exact[:, :, 0])

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        return self._head.backward(grad, addend)


def _pack(weight: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(weight, None))


def _product(x: Tensor, packed: Tensor, bias: Tensor | None, addend: Tensor | None) -> Tensor:
    operator = torch.ops.mkldnn._linear_pointwise
    if addend is None:
        return cast(Tensor, operator.default(x, packed, bias, "none", [], ""))
    return cast(Tensor, operator.binary(x, addend, packed, bias, "add"))


KERNELS: dict[str, type[DenseKernel]] = {"plain": Plain, "onednn": OneDnn}
