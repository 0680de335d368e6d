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
    if not torch.is_grad_enabled():
        return kernel.forward(x, functional.linear(x, lora.a) @ lora.b if lora else None)
    result: Tensor = _Project.apply(x, kernel, *lora) if lora else _Frozen.apply(x, kernel)
    return result


class _Frozen(torch.autograd.Function):
    """Keeps no tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Kernel) -> Tensor:
        ctx.kernel = kernel
        return kernel.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.kernel.backward(grad), None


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
    result: Tensor = _RmsNorm.apply(x, weight, epsilon, dtype)
    return result


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return (x * x).mean(-1, keepdim=True).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        inverse = _inverse_rms(x, epsilon)
        unit = x * inverse
        ctx.save_for_backward(unit.to(dtype), inverse, weight)
        return (unit * weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        unit, inverse, weight = ctx.saved_tensors
        unit, grad = unit.float(), grad.float() * weight
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(inverse), None, None, None


def swiglu(gate_up: Tensor) -> Tensor:
    if not gate_up.requires_grad:
        return _gated(gate_up)
    result: Tensor = _SwiGlu.apply(gate_up)
    return result


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


class _SwiGlu(torch.autograd.Function):
    """Keeps only its input."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _gated(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_up)
        (gate, up), (grad_gate, grad_up) = gate_up.chunk(2, dim=-1), result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=grad_gate)
        torch.mul(functional.silu(gate), grad, out=grad_up)
        return result


class Rotation(NamedTuple):
    """Rotary position embedding, in float32 whatever the model's dtype."""

    cos: Tensor  # for both halves of a head
    sin: Tensor  # for one

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, scale: float) -> "Rotation":
        angles = positions[:, None, None].float() * frequencies
        cos, sin = angles.cos() * scale, angles.sin() * scale
        return cls(torch.cat([cos, cos], -1), sin)

    def apply(self, heads: Tensor) -> Tensor:
        if not heads.requires_grad:
            return _rotated(heads, self, 1)
        result: Tensor = _Rotate.apply(heads, self)
        return result


def _rotated(heads: Tensor, rotation: Rotation, direction: int) -> Tensor:
    result = heads * rotation.cos
    (first, second), (new_first, new_second) = heads.chunk(2, dim=-1), result.chunk(2, dim=-1)
    new_first.addcmul_(second, rotation.sin, value=-direction)
    new_second.addcmul_(first, rotation.sin, value=direction)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation = rotation
        return _rotated(heads, rotation, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotated(grad, ctx.rotation, -1), None
