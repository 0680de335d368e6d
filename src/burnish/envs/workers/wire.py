"""What a worker and the trainer share: messages over a socket, and one marker in memory."""

import asyncio
import math
import mmap
import pickle
import struct
from dataclasses import dataclass
from typing import Any

from burnish.envs.loader import Spec

_LENGTH = struct.Struct("!Q")
_MARKER = struct.Struct("qd")
MARKER_BYTES = _MARKER.size
NOBODY = -1


@dataclass(frozen=True)
class Orders:
    """What a worker is told when it starts."""

    spec: Spec
    deadline: float  # seconds for each episode
    seed: int
    wants_contents: bool


def send(writer: asyncio.StreamWriter, *message: Any) -> None:
    if not writer.is_closing():
        data = pickle.dumps(message)
        writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> tuple[Any, ...] | None:
    """None once the other side has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return tuple(pickle.loads(await reader.readexactly(length)))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class Marker:
    """Whose code a worker is running, and when it is overdue. It can be read after a crash."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, MARKER_BYTES)

    def write(self, episode: int = NOBODY, due: float = math.inf) -> None:
        self._memory[:] = _MARKER.pack(episode, due)

    def read(self) -> tuple[int, float]:
        while (data := self._memory[:]) != self._memory[:]:  # it was being written
            pass
        episode, due = _MARKER.unpack(data)
        return episode, due

    def close(self) -> None:
        self._memory.close()
