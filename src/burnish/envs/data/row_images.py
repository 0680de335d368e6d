"""Reads the images that a data file's rows name or hold."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.envs.data.reading import MAX_UNPACKED_BYTES, USE_A_PART
from burnish.envs.data.values import parse_cell
from burnish.errors import InputError
from burnish.images.files import BadImage, data_url, names_container, unwrapped
from burnish.images.parts import check_count, embedded
from burnish.images.sight import SIGHT


class Album:
    """One data file's images. A file that many rows name is read once."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._read: dict[Any, str] = {}
        self._bytes = 0

    def url(self, source: Any) -> str:
        """Every use counts towards the limit, since a run stores each task with its images."""
        if not isinstance(source := unwrapped(source), str | bytes):
            return data_url(source, self.folder)  # which says what is wrong with it
        if source not in self._read and self._bytes <= MAX_UNPACKED_BYTES:
            self._read[source] = data_url(source, self.folder)
        self._bytes += len(self._read.get(source, ""))
        if self._bytes > MAX_UNPACKED_BYTES:
            limit = f"{MAX_UNPACKED_BYTES // 2**20:,} MB"
            cause = f"The data file's images exceed {limit}, as they are stored: once for each row."
            raise BadImage(cause, mend=f"Scale them down. {USE_A_PART}")
        return self._read[source]


class RowImages:
    """One row's images, given the cells of its image columns."""

    def __init__(self, album: Album, cells: list[Any]) -> None:
        self._album, self._placed = album, 0
        listed = (one for cell in cells for one in _listed(cell))
        self._sources = [one for one in listed if unwrapped(one) or holds_bytes(one)]

    def embed(self, messages: Any) -> Any:
        """A part that is only `{"type": "image"}` takes the column's next image."""
        return embedded(messages, self._url_of)

    @property
    def are_required(self) -> bool:
        """Whether the row makes sense only with them, so that they are no mere metadata."""
        return bool(self._placed) or any(map(holds_bytes, self._sources))

    def unplaced(self) -> list[str]:
        if 0 < self._placed < len(self._sources):
            raise self._miscounted()
        check_count(len(self._sources))
        return [self._album.url(source) for source in self._sources[self._placed :]]

    def offered(self) -> tuple[str, ...]:
        """Those that are not required. To a text model they are metadata, and are never read."""
        folder = self._album.folder
        if SIGHT.get() == "text" or all(names_container(one, folder) for one in self._sources):
            return ()
        try:
            return tuple(self.unplaced())
        except BadImage as error:
            error.mend += " If the model is not meant to see the column, rename it."
            raise

    def _url_of(self, part: Any) -> str:
        if unwrapped(part) is not None:
            return self._album.url(part)
        if self._placed == len(self._sources):
            raise self._miscounted()
        self._placed += 1
        return self._album.url(self._sources[self._placed - 1])

    def _miscounted(self) -> BadImage:
        return BadImage(
            f"The row has {len(self._sources)} image(s), and another number of places for them.",
            mend='Give its `images` column one for each {"type": "image"} in its messages.',
        )


def holds_bytes(cell: Any) -> bool:
    inner = cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list) else ()
    return isinstance(cell, bytes) or any(map(holds_bytes, inner))


def _listed(cell: Any) -> list[Any]:
    """A table holds a list as text, in JSON's quotes or Python's."""
    if isinstance(cell, str) and cell.startswith(('["', "['")):
        with suppress(InputError):
            cell = parse_cell(cell if cell[1] == '"' else cell.replace("'", '"'), "images")
    return cell if isinstance(cell, list) else [cell]
