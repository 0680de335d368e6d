"""A block's arithmetic and its gradients, in torch. `native` has the same operations in C."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from burnish.forest import Forest
from burnish.model.attention import Attention, TiledAttention
from burnish.model.kernels import Kernel, Plain
from burnish.model.low_rank import LowRank, MixedLowRank


class Rotation(NamedTuple):
    """Rotary position embedding. Both are [token, 1, half a head], in float32."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, scale: float) -> "Rotation":
        angles = positions[:, None, None].float() * frequencies
        return cls(angles.cos() * scale, angles.sin() * scale)


class Projected(NamedTuple):
    result: Tensor
    low: Tensor | None  # what passed between the adapter's two factors


class Operations:
    """Matrix products run in `dtype`. The residual stream, norms and rotations stay in float32."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kernel: Callable[[Tensor, Tensor | None], Kernel] = Plain,
    ) -> None:
        self.device, self.dtype, self.kernel = device, dtype, kernel

    def as_attended(self, heads: Tensor) -> Tensor:
        """Rounded as `over_forest` rounds them, so that sampler and learner score keys alike."""
        return heads

    def project(
        self,
        x: Tensor,
        kernel: Kernel,
        lora: LowRank | MixedLowRank | None,
        onto: Tensor | None = None,
    ) -> Projected:
        """A frozen layer plus its adapter, which is never merged: rounding would erase it."""
        low = addend = None
        if isinstance(lora, list):
            addend = x.new_zeros(len(x), lora[0][1].b.shape[1])
            for rows, own in lora:
                torch.mm(functional.linear(x[rows], own.a), own.b, out=addend[rows])
        elif lora:
            low = functional.linear(x, lora.a)
            addend = low @ lora.b
        result = kernel.forward(x, addend)
        return Projected(result if onto is None else onto + result, low)

    def project_back(self, grad: Tensor, kernel: Kernel, lora: LowRank | None) -> Projected:
        """The gradients of `project`'s input, and of its `low`."""
        grad = grad.to(self.dtype)
        if lora is None:
            return Projected(kernel.backward(grad), None)
        low = functional.linear(grad, lora.b)
        return Projected(kernel.backward(grad, low @ lora.a), low)

    def learn(self, lora: LowRank, x: Tensor, low: Tensor, grad_low: Tensor, grad: Tensor) -> None:
        """Adds one projection's share to the gradients of its factors."""
        a, b = lora.gradients
        a += grad_low.T @ x
        b += low.T @ grad.to(self.dtype)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """RMSNorm along the last dimension."""
        return functional.rms_norm(x, x.shape[-1:], eps=epsilon).mul_(weight)

    def norm_back(
        self, grad: Tensor, x: Tensor, weight: Tensor, epsilon: float, onto: Tensor | None = None
    ) -> Tensor:
        inverse = (x * x).mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        unit, grad = x * inverse, grad.float() * weight
        grad.addcmul_(unit, (grad * unit).mean(-1, keepdim=True), value=-1).mul_(inverse)
        return grad if onto is None else grad.add_(onto)

    def rotate(self, heads: Tensor, rotation: Rotation, direction: float = 1.0) -> None:
        """In place. The gradient is the same rotation in the other direction."""
        first, second = heads.chunk(2, dim=-1)
        across = first * rotation.sin
        first.mul_(rotation.cos).addcmul_(second, rotation.sin, value=-direction)
        second.mul_(rotation.cos).add_(across, alpha=direction)

    def gate(self, gate_up: Tensor) -> Tensor:
        """SwiGLU."""
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def gate_back(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient, and `gate`'s result again. Overwrites both arguments."""
        gate, up = gate_up.chunk(2, dim=-1)
        silu, grad_silu = functional.silu(gate), grad * up
        gated = silu * up
        torch.mul(silu, grad, out=up)
        gate.copy_(torch.ops.aten.silu_backward(grad_silu, gate))
        return gate_up, gated

    def over_forest(
        self,
        forest: Forest,
        queries: Sequence[int],
        window: int | None,
        rows: Sequence[int] | None = None,
    ) -> Attention:
        """Node `i` will be found in row `rows[i]` of the keys and values, or else in row `i`."""
        return TiledAttention(forest, queries, window, self.device, self.dtype, rows)
