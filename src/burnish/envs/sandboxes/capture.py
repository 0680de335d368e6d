"""Keeps the start and the end of a command's output, in bounded memory."""

MAX_BYTES = 256 * 2**20  # a command that writes more is ended


class Capture:
    def __init__(self, limit: int) -> None:
        self._head_limit, self._tail_limit = limit - limit // 2, limit // 2
        self.clear()

    def clear(self) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0

    def add(self, chunk: bytes) -> None:
        room = self._head_limit - len(self._head)
        self._total += len(chunk)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: max(0, len(self._tail) - self._tail_limit)]

    @property
    def is_flooded(self) -> bool:
        return self._total > MAX_BYTES

    @property
    def omitted(self) -> int:
        return self._total - len(self._head) - len(self._tail)

    def kept(self) -> bytes:
        gap = f"\n[… {self.omitted:,} bytes left out …]\n".encode() if self.omitted else b""
        return bytes(self._head + gap + self._tail)

    def text(self) -> str:
        return self.kept().decode(errors="replace")
