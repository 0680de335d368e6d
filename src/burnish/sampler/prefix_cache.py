"""Which prompt tokens have been computed, and in which slots. Holds no tensors."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from burnish.forest import Forest


class Owner(NamedTuple):
    """Nothing is shared between owners."""

    adapter_key: Hashable
    salt: str = ""


_Edge = tuple[Owner, int | None, int]  # a token, after its parent's slot if it has a parent


class PrefixCache:
    """A trie of tokens for each owner. The least recently used leaves make room."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._slots: OrderedDict[_Edge, int] = OrderedDict()
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._slots)

    def missing(self, owner: Owner, tokens: Sequence[int]) -> int:
        """How many of them would have to be computed."""
        slot = None
        for held, token in enumerate(tokens):
            if (slot := self._slots.get((owner, slot, token))) is None:
                return len(tokens) - held
        return 0

    def place(self, forest: Forest, owners: Sequence[Owner]) -> tuple[list[int], list[int]]:
        """From each node's owner: its slot, and the nodes whose slots are yet to be filled."""
        parents = forest.parents()
        slots: dict[int, int] = {}

        def edge(node: int) -> _Edge:
            parent = parents[node]
            above = None if parent is None else slots.get(parent, -1)
            return owners[node], above, forest.tokens[node]

        # Hits are claimed first, so that none of them is evicted for a miss.
        for node in range(len(forest)):
            if edge(node) in self._slots:
                slots[node] = self._slots[edge(node)]
                self._slots.move_to_end(edge(node))
        fresh = [node for node in range(len(forest)) if node not in slots]
        for node in fresh:
            slots[node] = self._vacant_slot(claimed=len(slots))
            self._slots[edge(node)] = slots[node]
        # Parents end up more recent than their children, so the oldest entry is always a leaf.
        for node in reversed(range(len(forest))):
            self._slots.move_to_end(edge(node))
        return [slots[node] for node in range(len(forest))], fresh

    def forget(self, adapter_key: Hashable) -> None:
        held = self._slots.items()
        self.release({slot for (owner, _, _), slot in held if owner.adapter_key == adapter_key})

    def release(self, slots: Collection[int]) -> None:
        """They must include all that lies below them."""
        for edge in [edge for edge, slot in self._slots.items() if slot in slots]:
            self._free.append(self._slots.pop(edge))

    def _vacant_slot(self, claimed: int) -> int:
        if self._free:
            return self._free.pop()
        is_full = len(self) >= self._capacity and len(self) > claimed
        return self._slots.popitem(last=False)[1] if is_full else len(self)
