"""A block's arithmetic. Frozen weights need no gradients, so the backward passes are our own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from burnish.model.kernels import Kernel


class LowRank(NamedTuple):
    """The LoRA factors of fused layers: their As stacked, and their Bs along a diagonal."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [rank, outputs]


def project(x: Tensor, kernel: Kernel, lora: LowRank | None) -> Tensor:
    """A frozen layer plus its adapter, which is never merged: bfloat16 would round it off."""
    if lora is None:
        return kernel.forward(x)
    if not torch.is_grad_enabled():
        return kernel.forward(x, functional.linear(x, lora.a) @ lora.b)
    result: Tensor = _Project.apply(x, kernel, *lora)  # type: ignore[no-untyped-call]
    return result


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Kernel, a: Tensor, b: Tensor) -> Tensor:
        low = functional.linear(x, a)
        ctx.kernel = kernel
        ctx.save_for_backward(x, low, a, b)
        return kernel.forward(x, low @ b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor]:
        x, low, a, b = ctx.saved_tensors
        grad_low = functional.linear(grad, b)
        grad_x = ctx.kernel.backward(grad, grad_low @ a) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_low.T @ x, low.T @ grad


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Normalises float32 `x` along its last dimension, and rounds to `dtype` at the end."""
    if not x.requires_grad:
        return (x * _inverse_rms(x, epsilon)).mul_(weight).to(dtype)
    result: Tensor = _RmsNorm.apply(x, weight, epsilon, dtype)  # type: ignore[no-untyped-call]
    return result


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return (x * x).mean(-1, keepdim=True).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        inverse = _inverse_rms(x, epsilon)
        unit = x * inverse
        ctx.save_for_backward(unit, inverse, weight)
        return (unit * weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        unit, inverse, weight = ctx.saved_tensors
        grad = grad.float() * weight
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(inverse), None, None, None


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


class Rotation(NamedTuple):
    """Rotary position embedding, in float32 whatever the model's dtype."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, scale: float) -> "Rotation":
        angles = positions[:, None, None].float() * frequencies
        cos, sin = angles.cos() * scale, angles.sin() * scale
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def apply(self, heads: Tensor) -> Tensor:
        swapped = heads.roll(heads.shape[-1] // 2, dims=-1)
        return torch.addcmul(heads * self.cos, swapped, self.signed_sin)
