"""Which prompt tokens have been computed, and in which slots. Holds no tensors."""

from collections import OrderedDict
from collections.abc import Hashable

from burnish.forest import Forest

# A token, after its parent's slot or, at the start of a prompt, after the adapter's key.
_Edge = tuple[Hashable, int]


class PrefixCache:
    """A trie of tokens for each adapter. The least recently used leaves make room."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._slots: OrderedDict[_Edge, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._slots)

    def place(self, forest: Forest, adapter_key: Hashable) -> tuple[list[int], list[int]]:
        """A slot for every node, and the nodes whose slots are yet to be filled."""
        parents = forest.parents()
        slots: dict[int, int] = {}

        def edge(node: int) -> _Edge:
            parent = parents[node]
            return (adapter_key,) if parent is None else slots.get(parent), forest.tokens[node]

        # Hits are claimed first, so that none of them is evicted for a miss.
        for node in range(len(forest)):
            if edge(node) in self._slots:
                slots[node] = self._slots[edge(node)]
                self._slots.move_to_end(edge(node))
        fresh = [node for node in range(len(forest)) if node not in slots]
        for node in fresh:
            full = len(self) >= self._capacity and len(self) > len(slots)
            slots[node] = self._slots.popitem(last=False)[1] if full else len(self)
            self._slots[edge(node)] = slots[node]
        # Parents end up more recent than their children, so the oldest entry is always a leaf.
        for node in reversed(range(len(forest))):
            self._slots.move_to_end(edge(node))
        return [slots[node] for node in range(len(forest))], fresh
