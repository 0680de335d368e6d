"""Files go up and come down by their digests, so nothing that the server has is sent again."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from burnish.client.connection import Connection, route
from burnish.client.packing import Packer, Parcel
from burnish.client.wire import Digests, PublishedEnvironment, Push
from burnish.config.text import unreadable
from burnish.envs.user_code import CODE_FILE
from burnish.errors import RunError
from burnish.training.progress import Say, size

_AT_ONCE, _CHUNK_BYTES, _NOTABLE_BYTES = 4, 2**20, 10**7


class LocalEnvironment:
    """A folder, a data file, or a file of code with the folder around it."""

    def __init__(self, path: Path, packer: Packer, has_tasks: bool) -> None:
        is_file = not path.is_dir()
        self.root = path.parent if is_file else path
        self.parcel = packer.pack(self.root if path.suffix == ".py" else path, has_tasks)
        self.entry = path if is_file and path.name != CODE_FILE else None
        if self.entry and self.entry not in self.parcel.files:
            self.parcel.add(packer.pack(path))
        name = self.entry.stem if self.entry else self.root.name
        self.name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:64] or "environment"

    def push(self, server: Connection, say: Say, name: str | None = None) -> PublishedEnvironment:
        bundle = self.parcel.bundle(self.parcel.names(self.root), self.entry)
        push = Push(name=self.name if name is None else name, bundle=bundle)
        upload(server, self.parcel, say)
        return server.call("POST", route("environments"), PublishedEnvironment, push)


def upload(server: Connection, parcel: Parcel, say: Say) -> None:
    asked = Digests(digests=sorted({file.sha256 for file in parcel.files.values()}))
    missing = {*server.call("POST", route("files", "missing"), Digests, asked).digests}
    sources = {digest: parcel.sources[digest] for digest in asked.digests if digest in missing}

    def send(digest: str) -> None:
        source = sources[digest]
        content = source if isinstance(source, bytes) else _chunks(source)
        server.call("PUT", route("files", digest), dict[str, Any], content=content)

    total = sum(one.stat().st_size for one in sources.values() if isinstance(one, Path))
    if total > _NOTABLE_BYTES or len(sources) > 500:
        say(f"Sending {len(sources):,} file(s), {size(total)}…")
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(threads.map(send, sources))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def download(server: Connection, path: str, to: Path, digest: str | None = None) -> None:
    found = hashlib.sha256()
    with server.stream("GET", path) as response, to.open("wb") as file:
        for chunk in response.iter_bytes(_CHUNK_BYTES):
            found.update(chunk)
            file.write(chunk)
    if digest and found.hexdigest() != digest:
        raise RunError(f"The server's copy of {to.name} is damaged.", mend="Tell an admin.")


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise unreadable(path, "local", error) from None
