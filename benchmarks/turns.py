"""Processes that take their steps in turn, so that a machine whose speed drifts treats them alike.

Each side has a process to itself, so that its peak memory is its own.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable

REPORT = "step-took"


class Clock:
    """In a side's process. It times whole steps, and the parts that `timing` wraps."""

    def __init__(self, device: str) -> None:
        self._device, self.counts = device, Counter()
        self.start()

    def start(self) -> None:
        self.counts.clear()
        self._started = self._now()

    def timing(self, part: str, function: Callable) -> Callable:
        def timed(*arguments: object, **options: object) -> object:
            before = self._now()
            result = function(*arguments, **options)
            self.counts[part] += self._now() - before
            return result

        return timed

    def end_step(self) -> None:
        """Reports, and waits until the other sides have taken their steps."""
        report = {"seconds": self._now() - self._started, "bytes": self._peak(), **self.counts}
        print(REPORT, json.dumps(report), file=sys.__stdout__, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.start()

    def _now(self) -> float:
        if self._device != "cpu":
            import torch

            torch.accelerator.synchronize()
        return time.perf_counter()

    def _peak(self) -> int:
        if self._device.startswith("cuda"):
            import torch

            return torch.cuda.max_memory_reserved(self._device)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024


class Side:
    """A process that takes a step each time it is told to. Its first is a warm-up."""

    def __init__(self, label: str, arguments: list[str], variables: dict[str, str]) -> None:
        self.label, self.reports = label, []
        self._process = subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.warm_up = self._wait()["seconds"]

    def step(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.reports.append(self._wait())

    def median(self, key: str = "seconds") -> float:
        return statistics.median(report.get(key, 0) for report in self.reports)

    @property
    def gigabytes(self) -> float:
        return self.reports[-1]["bytes"] / 1e9

    def end(self) -> None:
        self._process.communicate()

    def _wait(self) -> dict[str, float]:
        for line in self._process.stdout:
            if line.startswith(REPORT):
                return json.loads(line.removeprefix(REPORT))
        sys.exit(f"{self.label} failed.")
