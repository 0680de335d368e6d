"""Sound rows for the corpus. Each case uses them as they are, or spoils them in one way."""

import random
from itertools import product

from burnish import Task

CAPITALS = {
    "Austria": "Vienna",
    "Belgium": "Brussels",
    "Canada": "Ottawa",
    "Chile": "Santiago",
    "Cuba": "Havana",
    "Denmark": "Copenhagen",
    "Egypt": "Cairo",
    "Finland": "Helsinki",
    "France": "Paris",
    "Ghana": "Accra",
    "Greece": "Athens",
    "Hungary": "Budapest",
    "Ireland": "Dublin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Nepal": "Kathmandu",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
    "Portugal": "Lisbon",
    "Senegal": "Dakar",
    "Spain": "Madrid",
    "Thailand": "Bangkok",
    "Vietnam": "Hanoi",
}
NAMES = ["Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
GOODS = ["kettle", "lamp", "chair", "radio", "blanket", "toaster", "clock", "mirror", "fan", "rug"]
OPINIONS = {
    "negative": ["broke within a week", "was a waste of money"],
    "neutral": ["arrived on Tuesday", "comes in a box"],
    "positive": ["works beautifully", "is the best I have owned"],
}
STOCK = {
    f"{colour} {good}": 113 + 7 * place
    for place, (colour, good) in enumerate(product(["red", "blue", "green"], GOODS))
}


def sums(count=60):
    """Distinct sums, sorted by their answers."""
    pairs = random.Random(0).sample(list(product(range(11, 90), repeat=2)), count)
    return [
        {"input": f"What is {a} + {b}? Give only the number.", "output": str(a + b)}
        for a, b in sorted(pairs, key=sum)
    ]


def capitals():
    return [
        {"input": f"What is the capital of {country}?", "output": city}
        for country, city in CAPITALS.items()
    ]


def reviews():
    """Sorted by label. Every prompt lists all three."""
    return [
        {"input": f"Is this positive, negative or neutral?\nThe {good} {opinion}.", "output": label}
        for label, opinions in OPINIONS.items()
        for good, opinion in product(GOODS, opinions)
    ]


def bookings():
    return [
        {
            "input": f"Give name, day and guests as JSON: {name} wants {guests} seats on {day}.",
            "output": {"name": name, "day": day, "guests": guests},
        }
        for place, (name, day) in enumerate(product(NAMES, DAYS))
        for guests in [2 + place % 7]
    ]


def summaries():
    return [
        {
            "input": f"Summarise: {name} phoned on {day}, upset. Their {good} had still not come, "
            "and after a long talk we agreed to pay the money back.",
            "output": f"{name} gets a refund for a late {good}.",
        }
        for name, (day, good) in product(NAMES, zip(DAYS, GOODS, strict=False))
    ]


def running_totals(turns=3):
    """A turn for each of metadata["steps"]. The gold is the assistant's side alone."""
    rows, draw = [], random.Random(0)
    for start in range(100, 700, 20):
        steps = draw.sample(range(11, 40), turns)
        totals = [str(start + sum(steps[: turn + 1])) for turn in range(turns)]
        rows.append(
            {
                "input": f"Keep a running total from {start}. Give only the number.",
                "output": [assistant(total) for total in totals],
                "metadata": {"steps": steps, "totals": totals},
            }
        )
    return rows


def stock_questions():
    """The gold calls count_stock, and then answers."""
    return [
        {
            "input": f"How many of the {item} are in stock? Give only the number.",
            "output": [stock_calls(item), assistant(str(count))],
            "metadata": {"count": str(count)},
        }
        for item, count in STOCK.items()
    ]


def count_stock(item: str) -> int:
    """How many of an item the warehouse holds."""
    return STOCK[item]


def stock_calls(*items):
    calls = [{"name": "count_stock", "arguments": {"item": item}} for item in items]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def tasks_of(rows, split):
    """Every fifth row is held out."""
    return [
        Task(f"row-{place}", **row)
        for place, row in enumerate(rows)
        if split == ("dev" if place % 5 == 2 else "train")
    ]
