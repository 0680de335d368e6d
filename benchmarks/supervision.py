"""What checkpoints and supervision cost in the demo, and how fast 1,000 runs are listed.

    python benchmarks/supervision.py

Two whole demos differ by more than that cost, so each part of it is measured by itself.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from command import timed_train
from faults import progress, records

CONFIG = Path(__file__).resolve().parent.parent / "examples/demo.toml"
BURNISH = (sys.executable, "-m", "burnish")
SHORT = ["train.max_steps=1", "eval.max_examples=0"]
REPEATS, RUNS, SAMPLE_SECONDS = 5, 1000, 0.02


def start_and_end_seconds() -> float:
    """How much longer a run of one step takes under a supervisor than without one."""

    def timed(launcher: str) -> float:
        with tempfile.TemporaryDirectory() as runs:
            verdict, seconds = timed_train(
                CONFIG, Path(runs), [*SHORT, f"launcher.kind={launcher}"]
            )
            return (
                seconds - records(Path(verdict["adapter"]).parent / "metrics.jsonl")[0]["seconds"]
            )

    timed("inline")  # downloads the model, and times the kernels
    return median(timed("local") - timed("inline") for _ in range(REPEATS))


def watch_demo(run: Path) -> tuple[float, Counter[str], float]:
    """The command's time, the time in each phase, and the processor time of its two watchers."""
    started = sampled = time.perf_counter()
    command = psutil.Popen([*BURNISH, "train", CONFIG], stdout=subprocess.DEVNULL)
    phases: Counter[str] = Counter()
    watchers, readings = [], []
    while command.poll() is None:
        time.sleep(SAMPLE_SECONDS)
        phase, before, sampled = progress(run).get("phase"), sampled, time.perf_counter()
        phases[phase] += sampled - before
        if phase and not (run / "verdict.json").exists():
            attempt = watchers or records(run / "events.jsonl")[1]
            watchers = watchers or [command, psutil.Process(attempt["supervisor"])]
            with suppress(psutil.Error):
                readings.append(sum(sum(watcher.cpu_times()[:2]) for watcher in watchers))
    assert command.returncode == 0
    return time.perf_counter() - started, phases, readings[-1] - readings[0]


def listing_seconds(run: Path) -> float:
    """The copies have every file that a listing reads."""
    for number in range(RUNS - 1):
        copy = run.with_name(f"copy-{number}")
        shutil.copytree(run, copy, ignore=lambda _, names: [n for n in names if (run / n).is_dir()])
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        listed = subprocess.check_output([*BURNISH, "runs", "list"], text=True)
        times.append(time.perf_counter() - started)
        assert listed.count(" done ") == RUNS
    return median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as runs:
        os.environ["BURNISH_RUNS"], run = runs, Path(runs, CONFIG.stem)
        fixed = start_and_end_seconds()
        plan = json.loads(
            subprocess.check_output([*BURNISH, "train", CONFIG, "--dry-run", "--json"])
        )
        total, phases, watching = watch_demo(run)
        costs = {
            "starting and ending the supervisor and the worker": fixed,
            "saving checkpoints, rollouts, metrics and the adapter": phases["saving"],
            "processor time of the supervisor and the command": watching,
        }
        estimate = plan["estimates"]["seconds"]["value"]
        print(f"The demo took {total:.0f} s. Its plan said {estimate:.0f} s.")
        for name, seconds in (costs | {"in all": sum(costs.values())}).items():
            print(f"{name:56}{seconds:6.2f} s{seconds / total:7.2%}")
        print(f"Loading the frozen run and the weights took {phases['loading']:.2f} s.")
        print(f"runs list, over {RUNS:,} runs: {listing_seconds(run):.2f} s")


if __name__ == "__main__":
    main()
