"""Attention over a forest and while generating, by forest.c and replies.c."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.attention import AttendBack
from burnish.model.native.library import Library
from burnish.model.reply_batch import Places

_MAX_SHARES = 8  # of a key head's tiles, since each has a whole table of gradients


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("ends", "positions", "rows", "askers")),
        *((name, ctypes.c_int64) for name in ("count", "window")),
        *((name, ctypes.c_void_p) for name in ("queries", "keys", "values")),
        *((name, ctypes.c_int64) for name in ("query_stride", "key_stride", "value_stride")),
        *((name, ctypes.c_int64) for name in ("kv_heads", "group", "width")),
    )


class _Cache(ctypes.Structure):
    _fields_ = (
        ("at", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("layer", "values", "entry", "head")),
    )


class NativeForestAttention:
    def __init__(
        self,
        library: Library,
        forest: Forest,
        queries: Sequence[int],
        window: int | None,
        rows: Sequence[int] | None,
    ) -> None:
        self._library, self._window = library, window or 0
        columns = (forest.ends, forest.positions, rows or range(len(forest)), queries)
        self._columns = [torch.tensor(column, dtype=torch.int32) for column in columns]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, AttendBack]:
        mixed, log_totals = torch.empty(queries.shape), torch.empty(queries.shape[:2])
        self._library.call("attend", mixed, log_totals, self._problem(queries, keys, values))

        def pull_back(grad: Tensor) -> tuple[Tensor, Tensor]:
            rows, heads, width = keys.shape
            threads = torch.get_num_threads()
            shares = min(threads // math.gcd(threads, heads), _MAX_SHARES)
            grad_queries = torch.empty(queries.shape)
            tables = torch.zeros(shares, rows, 2 * heads, width)
            inputs = (self._problem(queries, keys, values), grad.contiguous(), mixed, log_totals)
            self._library.call("attend_back", grad_queries, tables, shares, rows, *inputs)
            return grad_queries, tables.sum(0)

        return mixed, pull_back

    def _problem(self, queries: Tensor, keys: Tensor, values: Tensor) -> _Problem:
        tables, (count, heads, width) = (queries, keys, values), queries.shape
        assert count == len(self._columns[-1])
        assert all(x.dtype == torch.float32 and x[0].is_contiguous() for x in tables)
        return _Problem(
            *(column.data_ptr() for column in self._columns),
            *(count, self._window),
            *(table.data_ptr() for table in tables),
            *(table.stride(0) for table in tables),
            *(keys.shape[1], heads // keys.shape[1], width),
        )


class NativeReplyAttention:
    def __init__(self, library: Library, places: Places) -> None:
        self._library, self._places = library, places
        self._rows = torch.tensor(places.rows)
        caches = (places.prompt_cache, places.row_cache)
        self._caches = [_Cache(cache.data_ptr(), *cache.stride()[:4]) for cache in caches]

    def __call__(self, layer: int, heads: Tensor) -> Tensor:
        shape, rows = self._places.shape, len(self._places.rows)
        assert len(heads) == rows and heads.is_contiguous()
        mixed = torch.empty(rows, shape.heads, shape.head_width)
        sizes = (rows, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_width)
        inputs = (heads, *self._caches, self._rows, *sizes, layer, shape.windows[layer] or 0)
        self._library.call("attend_replies", mixed, *inputs)
        return mixed
