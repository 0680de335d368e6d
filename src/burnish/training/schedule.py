"""Which tasks, and which learning rate, each step gets. Both follow from the step's number."""

import hashlib
import math
import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from burnish.config.schema import MAX_ENVIRONMENTS, Config
from burnish.runs.checkpoints import Checkpoint

WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 100
# The best rate falls as layers widen. These were tuned at the reference width.
_REFERENCE_WIDTH = 576
_REFERENCE_RATES = {"sft": 1e-3, "grpo": 3e-4, "opd": 1e-3}


def default_learning_rate(algorithm: str, width: int) -> float:
    return float(f"{_REFERENCE_RATES[algorithm] * min(1, _REFERENCE_WIDTH / width):.2g}")


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class Position(NamedTuple):
    """How far a run has come: its steps, and the tasks that they drew."""

    step: int = 0
    draws: int = 0

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "Position":
        return cls(checkpoint.step, checkpoint.state()["draws"]) if checkpoint else cls()


class Pool(NamedTuple):
    """The tasks of one environment, and its share of the draws."""

    tasks: range
    weight: float = 1.0


@dataclass(frozen=True)
class Schedule:
    tasks: int
    per_step: int
    draws: int
    peak_rate: float
    seed: int
    start: Position  # an extended run may go on from a last step that was not full
    shape: str = "linear"
    warmup_steps: int | None = None
    pools: tuple[Pool, ...] = ()  # where there are several

    @classmethod
    def of(
        cls,
        config: Config,
        tasks: int,
        peak_rate: float,
        start: Position,
        pools: Sequence[Pool] = (),
    ) -> "Schedule":
        train, per_step = config.train, config.tasks_per_step
        if train.max_steps:
            draws = start.draws + (train.max_steps - start.step) * per_step
        else:
            draws = train.epochs * tasks
        rates = (train.lr_schedule, train.warmup_steps)
        return cls(tasks, per_step, draws, peak_rate, config.seed, start, *rates, tuple(pools))

    @property
    def steps(self) -> int:
        return self.start.step + math.ceil((self.draws - self.start.draws) / self.per_step)

    def after(self, step: int) -> Position:
        drawn = self.start.draws + (step - self.start.step) * self.per_step
        return Position(step, min(drawn, self.draws))

    def indices(self, step: int) -> list[int]:
        """The step's tasks. Every pass over an environment is a new shuffle."""
        pools, first = self.pools or (Pool(range(self.tasks)),), self.after(step - 1).draws
        draws = islice(_in_proportion(pools, first), self.after(step).draws - first)
        chosen = []
        for number, draw in draws:
            tasks, seed = (
                pools[number].tasks,
                derive_seed(self.seed, number) if number else self.seed,
            )
            epoch, place = divmod(draw, len(tasks))
            chosen.append(tasks[_shuffle(len(tasks), seed, epoch)[place]])
        return chosen

    def pool_of(self, task: int) -> range:
        return next((pool.tasks for pool in self.pools if task in pool.tasks), range(self.tasks))

    def learning_rate(self, step: int) -> float:
        """Rises linearly to the peak, and then falls towards zero, or stays."""
        usual = min(math.ceil(WARMUP_SHARE * self.steps), MAX_WARMUP_STEPS)
        warmup = usual if self.warmup_steps is None else max(self.warmup_steps, 1)
        if step <= warmup:
            return self.peak_rate * (step / warmup)
        left = (self.steps + 1 - step) / (self.steps + 1 - warmup)
        shares = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1}
        return self.peak_rate * shares[self.shape]


def _in_proportion(pools: Sequence[Pool], skipped: int) -> Iterator[tuple[int, int]]:
    """Each draw's pool, and that pool's count of draws before it, which keeps close to its share.

    A pool's draw number n is due at (n + ½) / weight, so the order can be taken up anywhere.
    """
    weights, half = [Fraction(pool.weight) for pool in pools], Fraction(1, 2)
    shortly_before = max(skipped - len(pools), 0) / sum(weights)
    counts = [math.floor(shortly_before * weight + half) for weight in weights]
    while True:
        number = min(range(len(pools)), key=lambda n: (counts[n] + half) / weights[n])
        if sum(counts) >= skipped:
            yield number, counts[number]
        counts[number] += 1


@lru_cache(maxsize=2 * MAX_ENVIRONMENTS)
def _shuffle(count: int, seed: int, epoch: int) -> "array[int]":
    return array("q", random.Random(derive_seed(seed, "order", epoch)).sample(range(count), count))
