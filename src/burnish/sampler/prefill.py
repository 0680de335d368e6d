"""Takes newly admitted prompts into the pool, a pass at a time, whatever their adapters."""

from collections.abc import Sequence

from burnish.forest import Forest
from burnish.model.backend import Decoding, Joining
from burnish.model.lora import Adapter
from burnish.sampler.prefix_cache import Owner, PrefixCache
from burnish.sampler.scheduler import Prompt


class Prefill:
    """Only one may be under way, since the next could take its slots."""

    def __init__(
        self, prompts: Sequence[Prompt], prefixes: PrefixCache, decoding: Decoding
    ) -> None:
        self.prompts, self._prefixes, self._decoding = prompts, prefixes, decoding
        self._forest = Forest([], [], [], [])
        self._adapters: list[Adapter | None] = []
        self._paths: dict[Prompt, list[int]] = {}
        by_owner: dict[Owner, list[Prompt]] = {}
        for prompt in prompts:
            by_owner.setdefault(prompt.owner, []).append(prompt)
        owners: list[Owner] = []
        for owner, own in by_owner.items():
            owners += [owner] * self._plant(own)
        self._slots, self._fresh = prefixes.place(self._forest, owners)
        self._done = 0

    @property
    def is_done(self) -> bool:
        return self._done == len(self._fresh)

    @property
    def is_finite(self) -> bool:
        return self._decoding.are_finite([self._slots[node] for node in self._fresh[: self._done]])

    def advance(self, budget: int) -> int:
        """Makes one pass, unless every token was cached. Returns the number of its tokens."""
        if fresh := self._fresh[self._done : self._done + budget]:
            self._decoding.prefill(self._forest, self._slots, fresh, self._adapters)
        self._done += len(fresh)
        return len(fresh)

    def give_up(self) -> None:
        """Leaves in the prefix cache only what has been computed, and that only if it is sound."""
        unusable = self._fresh[self._done if self.is_finite else 0 :]
        self._prefixes.release({self._slots[node] for node in unusable})

    def joining(self, prompt: Prompt, rows: int) -> Joining:
        return Joining([self._slots[node] for node in self._paths[prompt]], rows, prompt.adapter)

    def _plant(self, prompts: Sequence[Prompt]) -> int:
        """Appends one owner's trees to the forest, and counts their nodes."""
        # A prompt's last token is its row's first input, so a cached prompt needs no pass at all.
        trees, first = Forest.of([prompt.ids[:-1] for prompt in prompts]), len(self._forest)
        self._forest.tokens.extend(trees.tokens)
        self._forest.positions.extend(trees.positions)
        self._forest.ends.extend(first + end for end in trees.ends)
        self._adapters += [prompts[0].adapter] * len(trees)
        for prompt, path in zip(prompts, trees.paths, strict=True):
            self._paths[prompt] = [first + node for node in path]
        return len(trees)
