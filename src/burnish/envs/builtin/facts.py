"""A single-turn task: find one fact among several."""

import random

from burnish.envs.rewards.choices import choice_reader
from burnish.envs.single_turn import SingleTurn
from burnish.types import Environment, Task

PEOPLE = {
    "train": "Anna Ben Carla David Elena Frank Grace Henry Iris Jack Kate Leo Maria Noah Olivia "
    "Peter Rosa Sam Tina Victor",
    "dev": "Alice Bruno Clara Daniel Emma Felix Gina Hugo Julia Kevin Laura Martin",
    "test": "Nina Oscar Paula Robert Sarah Thomas Vera Walter Zoe Adam Diana Eric",
}
CITIES = (
    *("Paris", "London", "Berlin", "Madrid", "Rome", "Tokyo", "Cairo", "Sydney"),
    *("Boston", "Dublin", "Vienna", "Moscow", "Toronto", "Chicago", "Athens", "Seattle"),
)
_SIZES = {"train": 2000, "dev": 200, "test": 200}
_FACTS = 5


def lookup() -> Environment:
    """Find one person's city among several facts. Each split has its own people."""

    def task(split: str, number: int) -> Task:
        rng = random.Random(f"lookup {split} {number}")
        people = rng.sample(PEOPLE[split].split(), _FACTS)
        homes = dict(zip(people, rng.sample(CITIES, _FACTS), strict=True))
        facts = " ".join(f"{person} lives in {city}." for person, city in homes.items())
        asked = rng.choice(people)
        return Task(f"{split}-{number}", f"{facts} Where does {asked} live?", homes[asked])

    read = choice_reader(CITIES)
    splits = {split: [task(split, n) for n in range(size)] for split, size in _SIZES.items()}
    return SingleTurn(
        lambda split: splits.get(split, []),
        lambda task, reply: float(read(reply.text) == read(task.output)),
    )
