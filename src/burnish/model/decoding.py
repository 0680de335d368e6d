"""The tuned decoder's cached keys and values, and its attention while generating."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from burnish.forest import Forest
from burnish.model.decoder import Decoder
from burnish.model.forest_pass import ForestPass, Pool
from burnish.model.lora import Adapter
from burnish.model.low_rank import FusedAdapter
from burnish.model.native.operations import NativeOperations
from burnish.model.native.step import NativeStep
from burnish.model.reply_batch import ReplyBatch
from burnish.model.step import Step, TorchStep
from burnish.model.transfer import upload
from burnish.model.trunk import Trunk
from burnish.types import Ids


class TunedDecoding:
    reads_tokens = False

    def __init__(self, decoder: Decoder, trunk: Trunk) -> None:
        self._decoder, self._pool, self._trunk = decoder, Pool(decoder), trunk
        self._batch = ReplyBatch(decoder.shape, decoder.device)
        self._adapter: Adapter | None = None
        self._fused = decoder.fuse(None)
        self._step = _step_of(decoder, self._fused)

    def prefill(
        self, forest: Forest, slots: Sequence[int], fresh: Sequence[int], adapter: Adapter | None
    ) -> None:
        self._use(adapter)
        self._pool.reserve(max(slots) + 1)
        run = ForestPass(self._decoder, forest, fresh, (), self._pool, slots, fills=True)
        self._trunk.prefill(run, forest, slots, fresh, adapter, self._fused)

    def add(self, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int) -> None:
        self._batch.add(self._pool.table, groups, max_tokens)

    def step(self, tokens: Sequence[int] | Tensor, adapter: Adapter | None) -> Tensor:
        self._use(adapter)
        device = self._decoder.device
        if isinstance(tokens, Tensor):  # unread, so they are taken to differ
            places, distinct = self._batch.advance(range(len(tokens))), tokens
        else:
            places = self._batch.advance(tokens)
            distinct = upload([tokens[row] for row in places.firsts], device)
        positions = upload([sum(places.rows[row][1:]) for row in places.firsts], device)
        logits = self._decoder.head.forward(self._step(distinct, positions, places))
        if len(logits) == len(tokens):
            return logits
        return logits.index_select(0, upload(places.nodes, device))

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._batch.keep(rows)
        else:  # gives the memory back, for the learner
            self._batch = ReplyBatch(self._decoder.shape, self._decoder.device)

    def read(self, ids: Ids, adapter: Adapter | None, budget: int) -> Iterator[Tensor]:
        forest, nodes, pool = Forest.of([ids]), range(len(ids)), Pool(self._decoder)
        fused = self._decoder.fuse(adapter)
        pool.reserve(len(ids))
        for start in nodes[::budget]:
            fresh = nodes[start : start + budget]
            run = ForestPass(self._decoder, forest, fresh, fresh, pool, nodes, fills=True)
            yield run.run(fused, "nothing")[0]

    def _use(self, adapter: Adapter | None) -> None:
        if adapter is not self._adapter:
            self._adapter, self._fused = adapter, self._decoder.fuse(adapter)
            self._step = _step_of(self._decoder, self._fused)


def _step_of(decoder: Decoder, adapter: FusedAdapter) -> Step:
    if isinstance(decoder.operations, NativeOperations):
        return NativeStep(decoder.operations.library, decoder, adapter)
    return TorchStep(decoder, adapter)
