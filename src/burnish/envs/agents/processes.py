"""Ends an agent's processes, which asyncio leaves running when their episode is cancelled."""

import asyncio
from contextlib import suppress

import psutil

_GRACE_SECONDS, _POLL_SECONDS = 2.0, 0.02


async def end_processes_with(variable: str, value: str) -> None:
    """This process's descendants that were started with the variable, and all of theirs."""
    processes = await asyncio.to_thread(_started_with, variable, value)
    try:
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while any(map(_is_alive, processes)):  # a wait would take their owner's status
                    await asyncio.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def _started_with(variable: str, value: str) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process not in found and process.environ().get(variable) == value:
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
