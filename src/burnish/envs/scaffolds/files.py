"""The files of a new environment: its code, generated rows, and a config for each algorithm."""

import json
import random
from collections.abc import Callable
from importlib.resources import files
from typing import Any

Row = dict[str, Any]

_COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
_THINGS = {
    "train": "bag ball bike boat book box car chair coat cup door hat kite lamp pen sock",
    "dev": "bed bowl bus desk flag scarf shirt tent",
}
_ROWS = {"train": 200, "dev": 50}
_CONFIG = """\
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
algorithm = "{algorithm}"

[environment]
id = "."

[train]
max_completion_tokens = {tokens}
{train}
"""


def scaffold(kind: str) -> dict[str, str]:
    make_row, tokens, grpo = _KINDS[kind]
    code = files(__package__).joinpath(f"{kind.replace('-', '_')}.py")
    return {
        "environment.py": code.read_text(encoding="utf-8"),
        **{f"dataset/{split}.jsonl": _rows(split, make_row) for split in _ROWS},
        "sft.toml": _CONFIG.format(algorithm="sft", tokens=tokens, train="epochs = 1"),
        "grpo.toml": _CONFIG.format(algorithm="grpo", tokens=tokens, train=grpo),
    }


def _rows(split: str, make_row: Callable[[dict[str, str], list[str]], Row]) -> str:
    rng, lines = random.Random(split), []
    for _ in range(_ROWS[split]):
        things = rng.sample(_THINGS[split].split(), 3)
        row = make_row(
            dict(zip(things, rng.sample(_COLOURS, 3), strict=True)), rng.sample(things, 2)
        )
        row["metadata"]["colours"] = _COLOURS
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


def _facts(stock: dict[str, str]) -> str:
    return " ".join(f"The {thing} is {colour}." for thing, colour in stock.items())


def _question(thing: str) -> str:
    return f"What colour is the {thing}?"


def _single_turn(stock: dict[str, str], asked: list[str]) -> Row:
    prompt = f"{_facts(stock)} {_question(asked[0])}"
    return {"input": prompt, "output": stock[asked[0]], "metadata": {}}


def _multi_turn(stock: dict[str, str], asked: list[str]) -> Row:
    gold = [{"role": "assistant", "content": stock[thing]} for thing in asked]
    questions = [[_question(thing), stock[thing]] for thing in asked]
    return {"input": _facts(stock), "output": gold, "metadata": {"questions": questions}}


def _tools(stock: dict[str, str], asked: list[str]) -> Row:
    thing = asked[0]
    call = {"name": "colour_of", "arguments": {"thing": thing}}
    gold = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": f"It is {stock[thing]}."},
    ]
    return {"input": _question(thing), "output": gold, "metadata": {"stock": stock, "asked": thing}}


_TOO_SMALL = """
# GRPO can only reward what a model tries, and one this small seldom calls a tool untaught.
# Use sft.toml for it, or choose a larger model."""
_KINDS = {
    "single-turn": (_single_turn, 16, "max_steps = 30"),
    "multi-turn": (_multi_turn, 16, 'max_steps = 30\ncredit_assignment = "per_turn"'),
    "tools": (_tools, 48, f"max_steps = 30\n{_TOO_SMALL}"),
}
