"""Watches the memory of sandboxes, since an ordinary user has no cgroup to limit it with."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.05
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_OWN_SHARE = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+) kB", re.MULTILINE)


@dataclass(eq=False)
class _Watch:
    proc: Path  # the sandbox's own /proc
    limit: int
    on_excess: Callable[[], None]


_watches: set[_Watch] = set()
_lock = threading.Lock()
_thread: threading.Thread | None = None


@contextmanager
def watching(proc: Path, limit: int, on_excess: Callable[[], None]) -> Iterator[None]:
    """From a thread, because an environment's code may block the event loop."""
    global _thread
    watch = _Watch(proc, limit, on_excess)
    with _lock:
        _watches.add(watch)
        if not (_thread and _thread.is_alive()):
            _thread = threading.Thread(target=_poll, name="burnish-sandboxes", daemon=True)
            _thread.start()
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)


def _poll() -> None:
    global _thread
    while True:
        time.sleep(POLL_SECONDS)
        with _lock:
            if not (watches := list(_watches)):
                _thread = None
                return
        for watch in watches:
            if _is_over(watch) and watch in _watches:
                watch.on_excess()


def _is_over(watch: _Watch) -> bool:
    """Resident sizes are quick to read, but count a shared page once for each process."""
    resident = dict(map(_resident, _numbered(watch.proc, but="1")))
    return sum(resident.values()) > watch.limit and (
        sum(_own_share(process, size) for process, size in resident.items()) > watch.limit
    )


def _numbered(folder: Path, but: str = "") -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if name.isdigit() and name != but]  # noqa: PTH208
    return []


def _resident(process: Path) -> tuple[Path, int]:
    """A process whose first thread has ended shows its memory only under the others."""
    if size := _resident_bytes(process):
        return process, size
    threads = ((one, _resident_bytes(one)) for one in _numbered(process / "task"))
    return next((entry for entry in threads if entry[1]), (process, 0))


def _resident_bytes(process: Path) -> int:
    with suppress(OSError, IndexError):
        return int((process / "statm").read_bytes().split()[1]) * _PAGE_BYTES
    return 0


def _own_share(process: Path, resident: int) -> int:
    try:
        return 1024 * sum(map(int, _OWN_SHARE.findall((process / "smaps_rollup").read_bytes())))
    except PermissionError:
        return resident
    except OSError:
        return 0
