"""Many clients over many adapters of one `burnish serve` process, in float32.

    python benchmarks/serving_adapters.py

It reports errors, whether each greedy reply equals that of its adapter alone, the server's memory
over a long load, and the throughput beside that of a single adapter. It fails on any error, or any
reply that differs.
"""

import argparse
import asyncio
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import openai
import psutil
from serving import by_clients, words

RANK, PROMPTS_AN_ADAPTER, READINGS = 16, 8, 8
CACHE_TOKENS, FILLING_WORDS = 16_384, 64  # the first is the prefix cache's bound on a CPU
Asked = tuple[str, str, int]  # adapter, prompt, reply tokens


def save_adapters(model: str, folder: Path, count: int) -> list[Path]:
    """Random, and large enough to change most replies."""
    import torch

    from burnish.config.schema import ComputeConfig
    from burnish.model.blueprint import Blueprint
    from burnish.model.lora import Adapter
    from burnish.model.source import ModelSource

    source = ModelSource.find(model)
    shapes = Blueprint.read(source, ComputeConfig()).adapted(None)
    paths = [folder / f"adapter-{seed}" for seed in range(count)]
    for seed, path in enumerate(paths):
        fresh = Adapter.create(shapes, RANK, 2 * RANK, seed, torch.device("cpu"))
        noise = torch.Generator().manual_seed(seed)
        weights = {
            name: weight + 0.02 * torch.randn(weight.shape, generator=noise)
            for name, weight in fresh.weights.items()
        }
        path.mkdir()
        replace(fresh, weights=weights).save(path, source)
    return paths


@contextmanager
def server_of(adapters: Sequence[Path], settings: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Its URL and its process id."""
    command = [sys.executable, "-m", "burnish", "serve", *map(str, adapters), "--port=0"]
    command += [f"--set={one}" for one in ("compute.dtype=float32", *settings)]
    keyless = os.environ | {"BURNISH_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=keyless) as process:
        try:
            if not (ready := re.search(r"http://\S+/v1", process.stdout.readline())):
                sys.exit("The server did not start.")
            yield ready[0], process.pid
        finally:
            process.terminate()


class Trial:
    def __init__(self, client: openai.AsyncOpenAI, names: Sequence[str], clients: int) -> None:
        self._client, self._names, self._clients = client, names, clients
        self._random = random.Random(0)
        self.requests, self.errors = 0, []

    def prompt(self, size: int) -> str:
        return f"Write about {words(size, self._random)}."

    async def replies(self, asked: Sequence[Asked], clients: int) -> tuple[list, float]:
        """Each reply's ids, or None, and the tokens a second."""
        results, seconds = await by_clients(self._ask, asked, clients)
        self.requests += len(results)
        self.errors += [one for one in results if isinstance(one, Exception)]
        found = [None if isinstance(one, Exception) else one for one in results]
        return found, sum(len(one or ()) for one in found) / seconds

    async def equality(self, tokens: int) -> bool:
        prompts = [self.prompt(5) for _ in range(PROMPTS_AN_ADAPTER)]
        asked = [(name, prompt, tokens) for prompt in prompts for name in self._names]
        alone, _ = await self.replies(asked, clients=1)
        # Shuffled, so that adapters meet in every order, and join batches that are under way.
        places = self._random.sample(list(range(len(asked))) * 3, 3 * len(asked))
        mixed, _ = await self.replies([asked[place] for place in places], self._clients)
        equal = sum(bool(one) and one == alone[at] for at, one in zip(places, mixed, strict=True))
        print(f"Equal to the same request, served alone: {equal} of {len(mixed)}")
        print(f"Distinct replies among those served alone: {len(set(alone))} of {len(alone)}")
        return equal == len(mixed)

    async def throughput(self, tokens: int, rounds: int) -> None:
        """In turns, so that a machine whose speed drifts treats both alike."""
        speeds: dict[int, list[float]] = {1: [], len(self._names): []}
        for _, count in itertools.product(range(rounds), speeds):
            asked = self._new(self._names[:count], 2 * self._clients, tokens)
            speeds[count].append((await self.replies(asked, self._clients))[1])
        for count, found in speeds.items():
            print(
                f"Tokens a second with {count} adapter(s): {', '.join(f'{s:.0f}' for s in found)}"
            )
        print(f"Ratio: {sum(speeds[len(self._names)]) / sum(speeds[1]):.0%}")

    async def memory(self, server: psutil.Process, requests: int, tokens: int) -> None:
        """The prefix cache grows to its bound first. New prompts then keep turning it over."""
        before = server.memory_info().rss
        filling = self._new(self._names, CACHE_TOKENS // FILLING_WORDS, 1, FILLING_WORDS)
        await self.replies(filling, len(self._names))
        readings = [server.memory_info().rss]
        print(f"Server's MB as its cache fills: {before / 1e6:.0f} to {readings[0] / 1e6:.0f}")
        for _ in range(READINGS):
            await self.replies(self._new(self._names, requests // READINGS, tokens), self._clients)
            readings.append(server.memory_info().rss)
        listed = ", ".join(f"{one / 1e6:.0f}" for one in readings)
        print(f"Server's MB from then on, every {requests // READINGS} requests: {listed}")

    def _new(self, names: Sequence[str], count: int, tokens: int, size: int = 3) -> list[Asked]:
        return [(names[place % len(names)], self.prompt(size), tokens) for place in range(count)]

    async def _ask(self, name: str, prompt: str, tokens: int) -> tuple[int, ...]:
        answer = await self._client.chat.completions.create(
            model=name,
            messages=[{"role": "user", "content": prompt}],
            temperature=0,
            max_tokens=tokens,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        return tuple(answer.choices[0].token_ids)


async def measure(url: str, pid: int, names: Sequence[str], asked: argparse.Namespace) -> int:
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        trial = Trial(client, names, asked.clients)
        all_equal = await trial.equality(tokens=16)
        await trial.throughput(tokens=32, rounds=asked.rounds)
        await trial.memory(psutil.Process(pid), asked.requests, tokens=2)
    print(f"Errors: {len(trial.errors)} of {trial.requests} requests", *trial.errors[:3], sep="\n")
    return bool(trial.errors) or not all_equal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000, help="For the memory readings.")
    parser.add_argument("--rounds", type=int, default=2, help="For the throughput.")
    parser.add_argument("--set", action="append", default=[], metavar="compute.KEY=VALUE")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapters = save_adapters(asked.model, Path(folder), asked.adapters)
        with server_of(adapters, asked.set) as (url, pid):
            return asyncio.run(measure(url, pid, [one.name for one in adapters], asked))


if __name__ == "__main__":
    sys.exit(main())
