"""A block's operations by the C kernels. What passes between them is always float32."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.attention import Attention
from burnish.model.kernels import Kernel
from burnish.model.low_rank import LowRank, MixedLowRank
from burnish.model.native.attention import NativeAttention
from burnish.model.native.library import Library
from burnish.model.native.panels import NativeKernel, factors_of
from burnish.model.operations import Operations, Projected, Rotation


class NativeOperations(Operations):
    def __init__(self, library: Library, dtype: str) -> None:
        super().__init__(torch.device("cpu"), torch.float32, partial(NativeKernel, library, dtype))
        self.library, self._call = library, library.call

    def project(
        self,
        x: Tensor,
        kernel: Kernel,
        lora: LowRank | MixedLowRank | None,
        onto: Tensor | None = None,
    ) -> Projected:
        assert isinstance(kernel, NativeKernel)
        mixed = lora if isinstance(lora, list) else [(slice(0, len(x)), lora)]
        return kernel.panels.product(x, onto, [factors_of(own, rows) for rows, own in mixed])

    def project_back(self, grad: Tensor, kernel: Kernel, lora: LowRank | None) -> Projected:
        assert isinstance(kernel, NativeKernel)
        factors = factors_of(lora, slice(0, len(grad)), back=True)
        return kernel.transpose.product(grad, None, [factors])

    def learn(self, lora: LowRank, x: Tensor, low: Tensor, grad_low: Tensor, grad: Tensor) -> None:
        (a, b), (forward, back) = lora.gradients, lora.bounds
        for total, narrow, wide, parts in (a, grad_low, x, back), (b, low, grad, forward):
            (rank, width), rows = total.shape, wide.shape[0]
            inputs = (narrow, rank, wide.contiguous(), width, rows, parts, len(lora.parts))
            self._call("add_factor_gradient", total, *inputs)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = torch.empty(x.shape)
        self._call("norm", out, x.contiguous(), *_norm_sizes(x, weight), float(epsilon))
        return out

    def norm_back(
        self, grad: Tensor, x: Tensor, weight: Tensor, epsilon: float, onto: Tensor | None = None
    ) -> Tensor:
        out, onto = torch.empty(x.shape), None if onto is None else onto.contiguous()
        inputs = (grad.contiguous(), onto, x.contiguous(), *_norm_sizes(x, weight))
        self._call("norm_back", out, *inputs, float(epsilon))
        return out

    def rotate(self, heads: Tensor, rotation: Rotation, direction: float = 1.0) -> None:
        rows, count, width = heads.shape
        self._call("rotate", heads, heads.stride(0), *rotation, rows, count, width // 2, direction)

    def gate(self, gate_up: Tensor) -> Tensor:
        out = torch.empty(len(gate_up), gate_up.shape[1] // 2)
        self._call("gate", out, gate_up, *out.shape)
        return out

    def gate_back(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        self._call("gate_back", grad, gate_up, *grad.shape)
        return gate_up, grad

    def over_forest(
        self,
        forest: Forest,
        queries: Sequence[int],
        window: int | None,
        rows: Sequence[int] | None = None,
    ) -> Attention:
        return NativeAttention(self.library, forest, queries, window, rows)


def _norm_sizes(x: Tensor, weight: Tensor) -> tuple[Tensor, int, int, int]:
    width = x.shape[-1]
    return weight, weight.numel() // width, x.numel() // width, width
