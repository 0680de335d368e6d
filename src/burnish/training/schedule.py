"""Which tasks, and which learning rate, each step gets. Both follow from the step's number."""

import hashlib
import math
import random
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from burnish.config.schema import Config
from burnish.runs.checkpoints import Checkpoint

WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 100
# The best rate falls as layers widen. These were tuned at the reference width.
_REFERENCE_WIDTH = 576
_REFERENCE_RATES = {"sft": 1e-3, "grpo": 3e-4}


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


@dataclass(frozen=True)
class Schedule:
    tasks: int
    per_step: int
    draws: int
    peak_rate: float
    seed: int
    start: Position  # an extended run may go on from a last step that was not full

    @classmethod
    def of(cls, config: Config, tasks: int, peak_rate: float, start: Position) -> "Schedule":
        train, per_step = config.train, config.tasks_per_step
        if train.max_steps:
            draws = start.draws + (train.max_steps - start.step) * per_step
        else:
            draws = train.epochs * tasks
        return cls(tasks, per_step, draws, peak_rate, config.seed, start)

    @property
    def steps(self) -> int:
        return self.start.step + math.ceil((self.draws - self.start.draws) / self.per_step)

    def after(self, step: int) -> Position:
        drawn = self.start.draws + (step - self.start.step) * self.per_step
        return Position(step, min(drawn, self.draws))

    def indices(self, step: int) -> list[int]:
        """The step's tasks. Every epoch is a new shuffle."""
        draws = range(self.after(step - 1).draws, self.after(step).draws)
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
