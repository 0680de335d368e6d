"""Latency and throughput of any endpoint that speaks OpenAI's chat API, as its clients see them.

    python benchmarks/serving.py http://127.0.0.1:8000/v1 --concurrency 1 8 32

Each client sends its next request when its last has ended. The key is read from BURNISH_API_KEY.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import secrets
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openai

PERCENTILES = (50, 95, 99)
LATENCIES = ("first_token", "per_token", "between_tokens", "end_to_end")
LOADS = ("short", "long-prompt", "shared-prefix")
# Common enough to be one token each.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month lot right study book eye job word side"
)


@dataclass(frozen=True)
class Timing:
    """In seconds from the request's start."""

    arrivals: list[float]  # of the chunks that have text
    end_to_end: float
    prompt_tokens: int
    reply_tokens: int

    @property
    def latencies(self) -> dict[str, list[float]]:
        """A reply without text has only an end."""
        first, later = self.arrivals[:1], self.reply_tokens - 1
        return {
            "first_token": first,
            "per_token": [(self.end_to_end - at) / later for at in first if later],
            "between_tokens": np.diff(self.arrivals).tolist(),
            "end_to_end": [self.end_to_end],
        }


def words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))


def prompts_for(load: str, count: int, short: int, long: int) -> list[str]:
    """New each time, so that a server's cache holds nothing of them but what they share."""
    rng = random.Random(secrets.randbits(64))
    shared = f"{words(long, rng)}\n" if load == "shared-prefix" else ""
    own = long + short if load == "long-prompt" else short
    return [
        f"{shared}{words(own, rng)}\nWrite a long story with these words." for _ in range(count)
    ]


async def timed(client: openai.AsyncOpenAI, model: str, prompt: str, **options: Any) -> Timing:
    start, arrivals, usage = time.perf_counter(), [], None
    chunks = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        stream=True,
        stream_options={"include_usage": True},
        **options,
    )
    async for chunk in chunks:
        usage = chunk.usage or usage
        deltas = [choice.delta.to_dict() for choice in chunk.choices]
        if any(
            one.get(key) for one in deltas for key in ("content", "reasoning", "reasoning_content")
        ):
            arrivals.append(time.perf_counter() - start)
    if usage is None:
        raise openai.OpenAIError("The stream reported no usage.")
    seconds = time.perf_counter() - start
    return Timing(arrivals, seconds, usage.prompt_tokens, usage.completion_tokens)


async def by_clients(
    ask: Callable[..., Awaitable[Any]], requests: Iterable[tuple], clients: int
) -> tuple[list[Any], float]:
    """Each request's result or error, in order, and the seconds that all of them took."""
    remaining, results = enumerate(requests), {}

    async def client() -> None:
        for place, request in remaining:
            try:
                results[place] = await ask(*request)
            except openai.OpenAIError as error:
                results[place] = error

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return [results[place] for place in sorted(results)], time.perf_counter() - start


def summary(results: Sequence[Timing | Exception], seconds: float) -> dict[str, Any]:
    timings = [one for one in results if isinstance(one, Timing)]
    row = {
        "requests": len(results),
        "errors": len(results) - len(timings),
        "prompt_tokens": sum(one.prompt_tokens for one in timings) // max(1, len(timings)),
        "tokens_a_second": sum(one.reply_tokens for one in timings) / seconds,
    }
    for name in LATENCIES:
        values = [1000 * value for one in timings for value in one.latencies[name]]
        found = np.percentile(values, PERCENTILES).tolist() if values else []
        row[f"{name}_ms"] = {f"p{n}": ms for n, ms in zip(PERCENTILES, found, strict=False)}
    return row


def table_row(row: dict[str, Any]) -> str:
    cells = [row[key] for key in ("load", "clients", "requests", "errors", "prompt_tokens")]
    cells.append(f"{row['tokens_a_second']:.0f}")
    cells += [" / ".join(f"{ms:.0f}" for ms in row[f"{name}_ms"].values()) for name in LATENCIES]
    return f"| {' | '.join(map(str, cells))} |"


async def measure(asked: argparse.Namespace) -> int:
    key = os.environ.get("BURNISH_API_KEY") or "none"
    options = {"max_tokens": asked.reply_tokens, "temperature": 0}
    options |= {} if asked.may_stop else {"extra_body": {"ignore_eos": True}}
    errors = 0
    async with openai.AsyncOpenAI(base_url=asked.url, api_key=key, max_retries=0) as client:
        models = asked.model or [(await client.models.list()).data[0].id]

        def ask(model: str, prompt: str) -> Awaitable[Timing]:
            return timed(client, model, prompt, **options)

        for model in models:
            await ask(model, "Warm up.")
        if not asked.json:
            heads = ["load", "clients", "requests", "errors", "prompt tokens", "tokens/s"]
            heads += [f"{name.replace('_', ' ')}, ms" for name in LATENCIES]
            print(f"Latencies are {' / '.join(f'p{n}' for n in PERCENTILES)}.\n")
            print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
        for load, clients in itertools.product(asked.load, asked.concurrency):
            count = max(asked.requests, 2 * clients)
            prompts = prompts_for(load, count, asked.short_words, asked.long_words)
            results, seconds = await by_clients(ask, zip(itertools.cycle(models), prompts), clients)
            row = {"load": load, "clients": clients, **summary(results, seconds)}
            print(json.dumps(row) if asked.json else table_row(row), flush=True)
            for error in {str(one) for one in results if isinstance(one, Exception)}:
                print(error, file=sys.stderr)
            errors += row["errors"]
    return errors


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="The base URL, which ends in /v1.")
    parser.add_argument("--model", nargs="+", help="Asked in turn. Default: the first listed.")
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--load", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--requests", type=int, default=16, help="At least two for each client.")
    parser.add_argument("--short-words", type=int, default=32, help="Each request's own.")
    parser.add_argument("--long-words", type=int, default=512, help="Added, or shared.")
    parser.add_argument("--reply-tokens", type=int, default=32)
    parser.add_argument("--may-stop", action="store_true", help="For a server without ignore_eos.")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each row.")
    asked = parser.parse_args(arguments)
    try:
        return bool(asyncio.run(measure(asked)))
    except openai.OpenAIError as error:  # before anything is measured
        sys.exit(f"{asked.url}: {error}")


if __name__ == "__main__":
    sys.exit(main())
