"""What is recorded about the hardware. A stand-in answers for nvidia-smi and for torch's GPUs."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch

from burnish.runs.folder import RunFolder
from burnish.training import telemetry
from burnish.training.telemetry import describe_hardware, recording_usage

UUID = "b8ea3855-276c-c9cb-b366-c6fa655957c5"  # torch leaves out NVIDIA's "GPU-"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(telemetry, "_LAST_READING_SECONDS", 30)  # the test machine may be busy
    return RunFolder(tmp_path)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Gives cuda:1 a UUID, and installs a script that answers only the right question about it."""
    card = SimpleNamespace(name="NVIDIA H100", total_memory=80 * 2**30, uuid=UUID)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {"cuda:1": card}.__getitem__)
    monkeypatch.setenv("PATH", str(tmp_path))
    question = (
        f"--id=GPU-{UUID} --query-gpu=memory.used,utilization.gpu,power.draw "
        "--format=csv,noheader,nounits"
    )

    def install(answer):
        script = tmp_path / "nvidia-smi"
        script.write_text(f'#!/bin/sh\n[ "$*" = "{question}" ] || exit 2\n{answer}\n')
        script.chmod(0o755)

    return install


def wait_for_lines(run, count):
    deadline = time.monotonic() + 30
    while len(run.lines("usage.jsonl")) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_processor_is_described_in_plain_json():
    hardware = describe_hardware("cpu")
    assert json.loads(json.dumps(hardware)) == hardware
    assert list(hardware) == ["device", "name", "memory_bytes", "cores", "threads"]
    assert 0 < len(hardware["name"]) < 80
    assert 0 < hardware["memory_bytes"] <= psutil.virtual_memory().total
    assert 0 < hardware["cores"] <= psutil.cpu_count()
    assert hardware["threads"] == torch.get_num_threads()


@pytest.mark.parametrize(
    ("file", "limit", "expected"),
    [
        ("memory.max", "1048576", 2**20),
        ("memory.max", "max", None),
        ("memory/memory.limit_in_bytes", "1048576", 2**20),
        ("memory/memory.limit_in_bytes", "9223372036854771712", None),
    ],
)
def test_memory_is_within_the_containers_limit(tmp_path, monkeypatch, file, limit, expected):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text(limit + "\n")
    monkeypatch.setattr(telemetry, "_CGROUP", tmp_path)
    assert describe_hardware("cpu")["memory_bytes"] == (expected or psutil.virtual_memory().total)


def test_a_gpu_is_described_by_its_own_name_and_memory(nvidia_smi):
    hardware = describe_hardware("cuda:1")
    assert (hardware["name"], hardware["memory_bytes"]) == ("NVIDIA H100", 80 * 2**30)


def test_apple_silicon_reports_its_device_memory(run, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M3")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 900)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 300)
    with recording_usage(run, "mps"):
        hardware = describe_hardware("mps")
    assert (hardware["name"], hardware["memory_bytes"]) == ("Apple M3", 900)
    assert run.lines("usage.jsonl")[0]["device_memory_bytes"] == 300


def test_usage_is_recorded_at_both_ends_and_counts_children(run):
    hoard = "held = b'x' * 2**27; print(flush=True); input()"
    with pytest.raises(KeyboardInterrupt), recording_usage(run, "cpu"):
        wait_for_lines(run, 1)
        child = subprocess.Popen(
            [sys.executable, "-c", hoard], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        child.stdout.readline()
        raise KeyboardInterrupt
    child.communicate(b"\n")
    first, last = run.lines("usage.jsonl")
    assert list(first) == ["time", "memory_bytes"]
    assert last["memory_bytes"] - first["memory_bytes"] > 2**26
    assert abs(datetime.now(UTC) - datetime.fromisoformat(last["time"])) < timedelta(minutes=1)


def test_recording_goes_on_at_intervals_after_a_write_fails(run, monkeypatch):
    monkeypatch.setattr(telemetry, "INTERVAL_SECONDS", 0.01)
    blocker = run.path / "usage.jsonl"
    blocker.mkdir()
    with recording_usage(run, "cpu"):
        time.sleep(0.2)
        blocker.rmdir()
        wait_for_lines(run, 3)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("echo '40960, 87, 412.53'", [40 * 2**30, 0.87, 412.53]),
        ("echo '0, 0, [N/A]'", [0, 0, None]),
        ("echo '[Insufficient Permissions], [Not Supported], 71.20'", [None, None, 71.2]),
        ("echo 'No devices were found'; exit 6", [None] * 3),
        (None, [None] * 3),
    ],
)
def test_a_gpu_is_read_by_its_uuid(run, nvidia_smi, answer, expected):
    if answer:
        nvidia_smi(answer)
    with recording_usage(run, "cuda:1"):
        pass
    usage = run.lines("usage.jsonl")[-1]
    assert [usage[name] for name in ("device_memory_bytes", "utilisation", "watts")] == expected
    assert usage["memory_bytes"] > 0


def test_a_hung_driver_is_not_waited_for(tmp_path, nvidia_smi, monkeypatch):
    monkeypatch.setattr(telemetry, "_COMMAND_SECONDS", 0.5)
    monkeypatch.setattr(telemetry, "_LAST_READING_SECONDS", 0.01)
    nvidia_smi("exec /bin/sleep 600")
    run = RunFolder(tmp_path)
    with recording_usage(run, "cuda:1"):
        pass
    assert len(run.lines("usage.jsonl")) < 2
    wait_for_lines(run, 2)
    assert run.lines("usage.jsonl")[0]["watts"] is None
