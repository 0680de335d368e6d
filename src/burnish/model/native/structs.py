"""The C kernels' structs, field for field. Whoever fills one keeps its tensors alive."""

from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from burnish.errors import RunError

_READABLE = frozenset([torch.float32, torch.int32, torch.int64, torch.uint8])


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not tensor.is_cpu or tensor.dtype not in _READABLE:
        raise RunError(
            f"The native kernel was given {tensor.dtype} on {tensor.device}.",
            mend="Leave torch's default dtype and device at float32 and the CPU.",
        )
    return tensor.data_ptr()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Weight(Structure):
    _fields_ = _fields(c_void_p, "panels steps bias") + _fields(c_int64, "inputs outputs dtype")


class Factors(Structure):
    _fields_ = _fields(c_void_p, "down up parts") + _fields(c_int64, "part_count rank start stop")


class Adapter(Structure):
    _fields_ = _fields(c_void_p, "factors") + _fields(c_int64, "start stop")


class Batch(Structure):
    _fields_ = _fields(c_void_p, "rows") + _fields(c_int64, "count kv_heads group width")


class Block(Structure):
    _fields_ = (
        ("weights", Weight * 4),
        *_fields(c_void_p, "attention_norm mlp_norm qk_norm"),
        ("window", c_int64),
    )


class Problem(Structure):
    _fields_ = (
        *_fields(c_void_p, "ends positions rows askers"),
        *_fields(c_int64, "count window"),
        *_fields(c_void_p, "queries keys values"),
        *_fields(c_int64, "query_stride key_stride value_stride kv_heads group width"),
    )
