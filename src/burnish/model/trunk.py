"""The sampler's passes over a step's prompts, kept so that the learner need not repeat them.

Micro-batches read the prompts' keys and values, and add up their gradients. Those then go back
through the prompts once.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from burnish.forest import Forest
from burnish.model.backend import Asked
from burnish.model.decoder import Decoder
from burnish.model.forest_pass import ForestPass, Pool
from burnish.model.lora import Adapter
from burnish.model.low_rank import FusedAdapter, Mixture

ABSENT = -1


@dataclass(frozen=True)
class _Kept:
    slots: set[int]
    backward: Callable[[], None]


class Trunk:
    """Keeps passes from the first on, while they are of one adapter and fit in `room` tokens."""

    def __init__(self, decoder: Decoder, room: int = 0) -> None:
        self.pool, self._room = Pool(decoder), room
        self.adapter: Adapter | None = None
        self.fused: FusedAdapter | None = None
        self._passes: list[_Kept] = []
        self._slots: dict[tuple[int, int], int] = {}  # by the parent's slot, and the token

    def prefill(
        self,
        run: ForestPass,
        forest: Forest,
        slots: Sequence[int],
        fresh: Sequence[int],
        adapter: Adapter | None,
        mixture: Mixture,
    ) -> None:
        """`adapter` is the one in the `mixture`, if that has only one."""
        fused = mixture.only
        filled = {slots[node] for node in fresh}
        if any(kept.slots & filled for kept in self._passes):  # the prefix cache has evicted it
            self.close(0)
        if self._room and not self._passes:
            self.adapter, self.fused = adapter, fused
        if not (adapter and fused) or fused is not self.fused or len(fresh) > self._room:
            self._room = 0
            run.run(mixture, "nothing")
            return
        self._room -= len(fresh)
        no_hidden, backward = run.run(fused, "activations")
        self._passes.append(_Kept(filled, partial(backward, no_hidden)))
        self.pool.reserve(max(filled) + 1)  # the sampler's may grow large, and goes when it is done
        self.pool.table[:, sorted(filled)] = run.pool.table[:, sorted(filled)]
        run.pool = self.pool
        parents = forest.parents()
        for node in fresh:
            parent = parents[node]
            above = ABSENT if parent is None else slots[parent]
            self._slots[above, forest.tokens[node]] = slots[node]

    def find(self, forest: Forest, at: Collection[int]) -> list[int]:
        """Each node's slot. One whose hidden state is wanted is absent, with all below it."""
        slots: list[int] = []
        for node, (parent, token) in enumerate(zip(forest.parents(), forest.tokens, strict=True)):
            above = ABSENT if parent is None else slots[parent]
            is_reachable = node not in at and (parent is None or above != ABSENT)
            slots.append(self._slots.get((above, token), ABSENT) if is_reachable else ABSENT)
        return slots

    def keep_what_pays(self, wanted: Sequence[Asked]) -> None:
        """A pass goes back whole, which costs more than it saves if few of its tokens are read."""
        read = {slot for forest, at in wanted for slot in self.find(forest, set(at))}
        pays = [2 * len(kept.slots & read) > len(kept.slots) for kept in self._passes]
        self.close([*pays, False].index(False))

    def close(self, passes: int) -> None:
        """Keeps only so many of the passes, and takes no more."""
        self._room, self._passes = 0, self._passes[:passes]
        held = set[int]().union(*(kept.slots for kept in self._passes))
        self._slots = {edge: slot for edge, slot in self._slots.items() if slot in held}

    @torch.inference_mode()  # as the passes were, whose tensors this overwrites
    def backward(self) -> None:
        while self._passes:
            self._passes.pop().backward()
