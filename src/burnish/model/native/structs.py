"""The C kernels' structs, field for field. Whoever fills one keeps its tensors alive."""

from ctypes import Structure, c_int64, c_void_p

from torch import Tensor


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Weight(Structure):
    _fields_ = _fields(c_void_p, "panels steps bias") + _fields(c_int64, "inputs outputs")


class Factors(Structure):
    _fields_ = _fields(c_void_p, "down up parts") + _fields(c_int64, "part_count rank")


class Cache(Structure):
    _fields_ = _fields(c_void_p, "at") + _fields(c_int64, "layer values entry head")


class Batch(Structure):
    _fields_ = (
        *_fields(Cache, "prompts replies"),
        *_fields(c_void_p, "rows"),
        *_fields(c_int64, "count kv_heads group width"),
    )


class Block(Structure):
    _fields_ = (
        ("weights", Weight * 4),
        ("factors", Factors * 4),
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
