"""Which tasks, and which learning rate, each step gets. Both follow from the step's number."""

import hashlib
import math
import random
from dataclasses import dataclass
from functools import lru_cache

from burnish.config.schema import Config

WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 100
# The best rate falls as layers widen. These were tuned at the reference width.
_REFERENCE_WIDTH = 576
_REFERENCE_RATES = {"sft": 1e-3, "grpo": 3e-4}


def default_learning_rate(algorithm: str, width: int) -> float:
    return float(f"{_REFERENCE_RATES[algorithm] * min(1, _REFERENCE_WIDTH / width):.2g}")


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@dataclass(frozen=True)
class Schedule:
    tasks: int
    per_step: int
    draws: int
    peak_rate: float
    seed: int

    @classmethod
    def of(cls, config: Config, tasks: int, peak_rate: float) -> "Schedule":
        train, per_step = config.train, config.tasks_per_step
        draws = train.max_steps * per_step if train.max_steps else train.epochs * tasks
        return cls(tasks, per_step, draws, peak_rate, config.seed)

    @property
    def steps(self) -> int:
        return math.ceil(self.draws / self.per_step)

    def indices(self, step: int) -> list[int]:
        """The step's tasks. Every epoch is a new shuffle."""
        draws = range((step - 1) * self.per_step, min(step * self.per_step, self.draws))
        places = (divmod(draw, self.tasks) for draw in draws)
        return [_shuffle(self.tasks, self.seed, epoch)[place] for epoch, place in places]

    def learning_rate(self, step: int) -> float:
        """Rises linearly to the peak, then falls linearly towards zero."""
        warmup = min(math.ceil(WARMUP_SHARE * self.steps), MAX_WARMUP_STEPS)
        remaining = (self.steps + 1 - step) / (self.steps + 1 - warmup)
        return self.peak_rate * min(step / warmup, remaining)


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(count), count)
