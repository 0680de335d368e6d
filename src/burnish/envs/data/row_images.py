"""Reads the images that a data file's rows name or hold."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.envs.data.reading import MAX_UNPACKED_BYTES, USE_A_PART
from burnish.envs.data.values import parse_cell
from burnish.envs.task_images import OFFERED
from burnish.errors import InputError
from burnish.images.files import BadImage, data_url, is_meant_as_image, unwrapped
from burnish.images.parts import check_count, embedded


class Album:
    """One data file's images. A file that many rows name is read once."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._read: dict[Any, str] = {}
        self._bytes = 0

    def url(self, source: Any) -> str:
        if not isinstance(source := unwrapped(source), str | bytes):
            return data_url(source, self.folder)  # which says what is wrong with it
        if source not in self._read:
            if self._bytes > MAX_UNPACKED_BYTES:
                cause = f"The data file's images exceed {MAX_UNPACKED_BYTES // 2**20:,} MB."
                raise BadImage(cause, mend=USE_A_PART)
            self._read[source] = data_url(source, self.folder)
            self._bytes += len(self._read[source]) * 3 // 4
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

    def offer(self) -> dict[str, Any]:
        """For the task's metadata."""
        if not any(is_meant_as_image(source, self._album.folder) for source in self._sources):
            return {}
        try:
            return {OFFERED: {"urls": self.unplaced()}}
        except BadImage as error:
            return {OFFERED: {"cause": error.cause, "mend": error.mend}}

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
