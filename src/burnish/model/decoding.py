"""The tuned decoder's cached keys and values, and its attention while generating."""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from burnish.forest import Forest
from burnish.model.backend import Joining
from burnish.model.caches import PaddedCache, RaggedCache
from burnish.model.decoder import Decoder
from burnish.model.forest_pass import ForestPass, Pool
from burnish.model.lora import Adapter
from burnish.model.low_rank import FusedAdapter, Mixture
from burnish.model.native.operations import NativeOperations
from burnish.model.native.step import NativeStep
from burnish.model.reply_batch import ReplyBatch
from burnish.model.step import Step, TorchStep
from burnish.model.transfer import upload
from burnish.model.trunk import Trunk
from burnish.types import Ids


class TunedDecoding:
    reads_tokens, mixes_adapters = False, True

    def __init__(self, decoder: Decoder, trunk: Trunk) -> None:
        self._decoder, self._pool, self._trunk = decoder, Pool(decoder), trunk
        self._base, self._step = decoder.fuse(None), _step_of(decoder)
        self.pads = not isinstance(self._step, NativeStep)
        self._batch = self._empty_batch()
        self._fused: WeakKeyDictionary[Adapter, FusedAdapter] = WeakKeyDictionary()

    def prefill(
        self,
        forest: Forest,
        slots: Sequence[int],
        fresh: Sequence[int],
        adapters: Sequence[Adapter | None],
    ) -> None:
        self._pool.reserve(max(slots) + 1)
        run = ForestPass(self._decoder, forest, fresh, (), self._pool, slots, fills=True)
        mixture = Mixture([self._fuse(adapters[node]) for node in fresh])
        self._trunk.prefill(run, forest, slots, fresh, adapters[fresh[0]], mixture)

    def are_finite(self, slots: Sequence[int]) -> bool:
        last_layer = self._pool.table[-1]  # which a NaN reaches from any other
        return not slots or bool(last_layer[list(slots)].isfinite().all())

    def add(self, groups: Sequence[Joining], max_tokens: int) -> None:
        fused = [(slots, rows, self._fuse(adapter)) for slots, rows, adapter in groups]
        self._batch.add(self._pool.table, fused, max_tokens)

    def step(self, tokens: Sequence[int] | Tensor) -> Tensor:
        device, head = self._decoder.device, self._decoder.head
        if isinstance(tokens, Tensor):  # unread, so they are taken to differ
            places = self._batch.advance(range(len(tokens)))
            distinct = tokens.index_select(0, upload(places.firsts, device))
        else:
            places = self._batch.advance(tokens)
            distinct = upload([tokens[row] for row in places.firsts], device)
        positions = upload([sum(places.rows[row][1:]) for row in places.firsts], device)
        hidden, nodes = self._step(distinct, positions, places), upload(places.nodes, device)
        if len(hidden) == len(tokens):  # the states are far smaller than the logits
            return head.forward(hidden.index_select(0, nodes))
        return head.forward(hidden).index_select(0, nodes)

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._batch.keep(rows)
        else:  # gives the memory back, for the learner
            self._batch = self._empty_batch()

    def read(self, ids: Ids, adapter: Adapter | None, budget: int) -> Iterator[Tensor]:
        forest, nodes, pool = Forest.of([ids]), range(len(ids)), Pool(self._decoder)
        fused = self._fuse(adapter)
        pool.reserve(len(ids))
        for start in nodes[::budget]:
            fresh = nodes[start : start + budget]
            run = ForestPass(self._decoder, forest, fresh, fresh, pool, nodes, fills=True)
            yield run.run(fused, "nothing")[0]

    def forget(self, adapter: Adapter) -> None:
        self._fused.pop(adapter, None)

    def _empty_batch(self) -> ReplyBatch:
        cache = PaddedCache if self.pads else RaggedCache
        return ReplyBatch(self._decoder.shape, self._decoder.device, cache)

    def _fuse(self, adapter: Adapter | None) -> FusedAdapter:
        if adapter is None:
            return self._base
        if adapter not in self._fused:
            self._fused[adapter] = self._decoder.fuse(adapter)
        return self._fused[adapter]


def _step_of(decoder: Decoder) -> Step:
    if isinstance(decoder.operations, NativeOperations):
        return NativeStep(decoder.operations.library, decoder)
    return TorchStep(decoder)
