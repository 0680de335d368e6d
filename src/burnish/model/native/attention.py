"""Attention over a forest, by forest.c."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.attention import AttendBack
from burnish.model.native.library import Library
from burnish.model.native.structs import Problem, address

_MAX_SHARES = 8  # of a key head's tiles, since each has a whole table of gradients


class NativeAttention:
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

        def pull_back(grad: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            rows, heads, width = keys.shape
            threads = torch.get_num_threads()
            shares = min(threads // math.gcd(threads, heads), _MAX_SHARES)
            grad_queries = torch.empty(queries.shape)
            tables = torch.zeros(shares, rows, 2 * heads, width)
            inputs = (self._problem(queries, keys, values), grad.contiguous(), mixed, log_totals)
            self._library.call("attend_back", grad_queries, tables, shares, rows, *inputs)
            return grad_queries, tables.sum(0)

        return mixed, pull_back

    def _problem(self, queries: Tensor, keys: Tensor, values: Tensor) -> Problem:
        tables, (count, heads, width) = (queries, keys, values), queries.shape
        assert count == len(self._columns[-1])
        assert all(x[0].is_contiguous() for x in tables)
        return Problem(
            *map(address, self._columns),
            *(count, self._window),
            *map(address, tables),
            *(table.stride(0) for table in tables),
            *(keys.shape[1], heads // keys.shape[1], width),
        )
