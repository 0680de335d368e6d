"""Asynchronous RL: what it saves when an environment waits, and what a killed sampler costs.

python benchmarks/asynchronous.py waiting [KEY=VALUE…]
python benchmarks/asynchronous.py killed [KEY=VALUE…]
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx2
from command import timed_train

DEMO = Path(__file__).resolve().parent.parent / "examples/demo.toml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAG = "train.max_off_policy_steps=2"
KILLED_AFTER = 20
# The demo's tasks. The reward varies in every group, so that no update is ever skipped.
WAITING = """
import asyncio, random
from burnish.envs.builtin.facts import lookup

class Waiting:
    def __init__(self, seconds):
        self.seconds, self.tasks = seconds, lookup().tasks

    async def run(self, task, policy):
        await policy([{"role": "user", "content": task.input}])
        await asyncio.sleep(self.seconds)
        return random.random()

def load_environment(seconds):
    return Waiting(seconds)
"""


def metrics_of(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def summary(lines: list[dict[str, Any]]) -> str:
    seconds = sum(line["seconds"] for line in lines)
    return (
        f"idle {sum(line['idle_seconds'] for line in lines) / seconds:.0%}, "
        f"lag {fmean(line['policy_lag'] for line in lines):.1f} on average and "
        f"{max(line['max_policy_lag'] for line in lines)} at most, "
        f"{sum(line['stale_drops'] for line in lines)} stale group(s)"
    )


def waiting(folder: Path, assignments: list[str]) -> None:
    (folder / "waiting").mkdir()
    (folder / "waiting/environment.py").write_text(WAITING)

    def steps(name: str, count: int, wait: float, *more: str) -> list[dict[str, Any]]:
        config = folder / f"{name}.toml"
        config.write_text(DEMO.read_text().replace('"lookup"', '"waiting"'))
        settings = [f"train.max_steps={count}", f"environment.params.seconds={wait}"]
        settings += ["train.learning_rate=1e-5", "eval.max_examples=0", *more, *assignments]
        timed_train(config, folder, settings, flags=["--skip-check"])
        return metrics_of(folder / name)

    wait = fmean(line["seconds"] for line in steps("computing", 6, 0)[1:])
    runs = (steps("in-turn", 20, wait), steps("overlapping", 20, wait, LAG))
    in_turn, overlapping = (fmean(line["seconds"] for line in lines) for lines in runs)
    print(f"a step computes for {wait:.2f} s, and every episode waits as long")
    print(f"synchronous   {in_turn:.2f} s a step")
    print(f"asynchronous  {overlapping:.2f} s a step: {summary(runs[1])}")
    print(f"{in_turn / overlapping:.2f} times as fast, with the pipeline's start and end")


def serve(port: int, runs: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "burnish", "serve", MODEL, f"--adapters={runs}"]
    return subprocess.Popen([*command, f"--port={port}"], stdout=sys.stderr)


def is_up(port: int) -> bool:
    try:
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx2.RequestError:
        return False


def killed(folder: Path, assignments: list[str]) -> None:
    # Two processes that each took every core would spin against each other.
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 2) // 2, 1)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server, settings = serve(port, folder), [f"sampler.url=http://127.0.0.1:{port}/v1", LAG]
    try:
        while server.poll() is None and not is_up(port):
            time.sleep(0.5)
        with ThreadPoolExecutor(1) as pool:
            training = pool.submit(timed_train, DEMO, folder, settings + assignments)
            while len(metrics_of(folder / "demo")) < KILLED_AFTER and not training.done():
                time.sleep(0.5)
            server.kill()
            server.wait()
            server = serve(port, folder)
            verdict, seconds = training.result()
    finally:
        server.kill()
    lines, log = metrics_of(folder / "demo"), (folder / "demo/log.txt").read_text()
    attempts = len(list((folder / "demo/attempts").iterdir()))
    print(f"{verdict['base']['score']:.1%} -> {verdict['tuned']['score']:.1%} in {seconds:.0f} s")
    print(f"{log.count('is back')} outage(s), {attempts} attempt(s), {summary(lines)}")
    print(f"{sum(line['unscored'] for line in lines)} episode(s) were not scored")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["waiting", "killed"])
    parser.add_argument("assignments", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        part = waiting if arguments.part == "waiting" else killed
        part(Path(folder), arguments.assignments)


if __name__ == "__main__":
    main()
