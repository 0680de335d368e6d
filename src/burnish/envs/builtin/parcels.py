"""A tool-use task: find a customer's order, and then track it."""

import itertools
import random
from collections.abc import Sequence

from burnish.envs.builtin.facts import CITIES, PEOPLE
from burnish.envs.rewards.choices import choice_reader
from burnish.envs.tools import use_tools
from burnish.types import Message, Policy, Task

_SURNAMES = {
    "train": "Smith Jones Brown Miller Davis Garcia Wilson Moore Taylor Lee Clark Lewis Young King "
    "Patel Kim Chen Silva Novak Rossi Weber Dubois Okafor Tanaka Ivanov",
    "dev": "Hall Allen Wright Scott Green Baker Nelson Lopez Singh Nguyen Costa Fischer Moreau "
    "Mensah Sato Petrov Jensen",
    "test": "Hill Carter Turner Parker Evans Collins Perez Shah Tran Ricci Becker Laurent Diallo "
    "Suzuki Sokolov Larsen Murphy",
}
_CITIES = {
    "train": " ".join(CITIES),
    "dev": "Lisbon Oslo Prague Warsaw Denver Miami Lima Delhi Seoul Nairobi Perth Zurich",
    "test": "Milan Helsinki Budapest Dallas Quito Mumbai Osaka Lagos Geneva Havana Kyiv",
}
_ORDERS = {"train": range(100, 600), "dev": range(600, 660), "test": range(660, 720)}

_read_city = choice_reader(" ".join(_CITIES.values()).split())


class Parcels:
    """Each split has its own customers, order numbers and cities."""

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in _ORDERS:
            return []
        rng, orders = random.Random(f"parcels {split}"), _ORDERS[split]
        names = itertools.product(PEOPLE[split].split(), _SURNAMES[split].split())
        customers = rng.sample([" ".join(name) for name in names], len(orders))
        return [
            _task(customer, order, rng.choice(_CITIES[split].split()))
            for customer, order in zip(customers, orders, strict=True)
        ]

    async def run(self, task: Task, policy: Policy) -> float:
        """Scores 1 if the last reply names the parcel's city and no other, in any wording."""
        facts = task.metadata

        def find_order(customer: str) -> str:
            """Get a customer's order number."""
            known = customer.strip().casefold() == facts["customer"].casefold()
            return f"Order {facts['order']}" if known else "No such customer."

        def track(order: int) -> str:
            """Get the city that an order is in."""
            return facts["city"] if order == facts["order"] else "No such order."

        transcript = await use_tools(policy, task.input, [find_order, track], max_turns=4)
        return float(_read_city(transcript.text) == _read_city(facts["city"]))


def _task(customer: str, order: int, city: str) -> Task:
    gold = [
        _calling("find_order", customer=customer),
        _calling("track", order=order),
        {"role": "assistant", "content": f"It is in {city}."},
    ]
    facts = {"customer": customer, "order": order, "city": city}
    return Task(f"order-{order}", f"Which city is the parcel for {customer} in?", gold, facts)


def _calling(tool: str, **arguments: object) -> Message:
    calls = [{"name": tool, "arguments": arguments}]
    return {"role": "assistant", "content": None, "tool_calls": calls}
