"""What a run's hardware is, and how much of it the run uses."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

import psutil
import torch

from burnish.runs.folder import RunFolder, now

INTERVAL_SECONDS = 15.0
_COMMAND_SECONDS, _LAST_READING_SECONDS = 5.0, 0.5
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")


def describe_hardware(device: str) -> dict[str, Any]:
    if device.startswith("cuda"):
        properties = torch.cuda.get_device_properties(device)
        name, memory = properties.name, properties.total_memory
    elif device == "mps":
        name, memory = torch.backends.mps.get_name(), torch.mps.recommended_max_memory()
    else:
        name, memory = _processor_name(), _memory_limit()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "device": device,
        "name": name,
        "memory_bytes": memory,
        "cores": cores,
        "threads": torch.get_num_threads(),
    }


@contextmanager
def recording_usage(run: RunFolder, device: str) -> Iterator[None]:
    """Adds a line to `usage.jsonl` at the start, at intervals and at the end."""
    ended = Event()

    def record() -> None:
        with suppress(Exception):  # such as a full disk, which is for training to report
            usage = {"time": now(), "memory_bytes": _resident_bytes()}
            run.append("usage.jsonl", usage | _device_usage(device))

    def keep_recording() -> None:
        record()
        while not ended.wait(INTERVAL_SECONDS):
            record()
        record()

    recorder = Thread(target=keep_recording, name="usage", daemon=True)
    recorder.start()
    try:
        yield
    finally:
        ended.set()
        recorder.join(_LAST_READING_SECONDS)


def _processor_name() -> str:
    if platform.system() == "Darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return " ".join(found[1].split())
    return platform.machine()


def _memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for name in _MEMORY_LIMITS:  # a container sees its host's memory otherwise
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUP / name).read_text()))
    return min(limits)


def _resident_bytes() -> int:
    total, worker = 0, psutil.Process()
    for process in (worker, *worker.children(recursive=True)):
        with suppress(psutil.Error):  # it has just ended
            total += process.memory_info().rss
    return total


def _device_usage(device: str) -> dict[str, float | None]:
    if device == "mps":
        return {"device_memory_bytes": torch.mps.driver_allocated_memory()}
    if not device.startswith("cuda"):
        return {}
    # nvidia-smi numbers the devices in its own way, whatever CUDA_VISIBLE_DEVICES says.
    fields = _output(
        "nvidia-smi",
        f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}",
        "--query-gpu=memory.used,utilization.gpu,power.draw",
        "--format=csv,noheader,nounits",
    ).split(",")
    mebibytes, percent, watts = map(_number, fields) if len(fields) == 3 else (None, None, None)
    return {
        "device_memory_bytes": None if mebibytes is None else int(mebibytes * 2**20),
        "utilisation": None if percent is None else percent / 100,
        "watts": watts,
    }


def _number(field: str) -> float | None:
    """None for what a device cannot measure: `[N/A]`, `[Not Supported]` and the like."""
    return float(field) if re.fullmatch(r"\s*\d+(\.\d+)?\s*", field) else None


def _output(*command: str) -> str:
    """Empty if the command is missing, fails or hangs."""
    with suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_COMMAND_SECONDS
        )
        return printed.decode(errors="replace").strip()
    return ""
