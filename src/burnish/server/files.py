"""Uploaded files, each stored once under its SHA-256, and never under a name of the sender's."""

import asyncio
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from burnish.client.bundle import Bundle
from burnish.openai_api.errors import ApiError
from burnish.runs.files import PARTIAL
from burnish.training.progress import size

_RESERVE_BYTES = 2**28  # of the disk, which uploads leave to the runs
_GRACE_SECONDS = 86400  # for which a file may wait for the order that needs it


class Files:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self._max_bytes = folder, max_bytes
        folder.mkdir(exist_ok=True)

    def missing(self, digests: Iterable[str]) -> list[str]:
        """The others count as just uploaded."""
        absent = []
        for digest in digests:
            try:
                os.utime(self.folder / digest)
            except FileNotFoundError:
                absent.append(digest)
        return absent

    async def receive(self, digest: str, chunks: AsyncIterator[bytes]) -> None:
        found, room = hashlib.sha256(), shutil.disk_usage(self.folder).free - _RESERVE_BYTES
        descriptor, name = tempfile.mkstemp(prefix=PARTIAL, dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                async for chunk in chunks:
                    if file.tell() + len(chunk) > room:
                        raise ApiError(507, "The server's disk is nearly full. Tell an admin.")
                    found.update(chunk)
                    file.write(chunk)
                if found.hexdigest() != digest:
                    cause = "A file does not match its digest. Did it change while it was sent?"
                    raise ApiError(400, cause)
                file.flush()
                await asyncio.to_thread(os.fsync, descriptor)
            Path(name).chmod(0o444)
            Path(name).replace(self.folder / digest)
        finally:
            Path(name).unlink(missing_ok=True)

    def size_of(self, bundle: Bundle) -> int:
        """Once it is laid out. All its files must be here, and within the limit together."""
        digests = [file.sha256 for file in bundle.files.values()]
        if missing := self.missing({*digests}):
            raise ApiError(409, f"{len(missing):,} of its files have not been uploaded.")
        total = sum((self.folder / digest).stat().st_size for digest in digests)
        if total > self._max_bytes:
            cause = f"The files have {size(total)}, and the server takes {size(self._max_bytes)}."
            raise ApiError(413, cause)
        return total

    def keep_only(self, needed: Collection[str]) -> None:
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if path.name not in needed and path.stat().st_mtime < time.time() - _GRACE_SECONDS:
                    path.unlink()
