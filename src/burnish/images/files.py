"""An image, however it was given, as a data URL within the limits. Nothing is ever fetched."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from burnish.errors import InputError, shorten

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 25_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some others start a program to be read

_SOURCE_KEYS = ("image_url", "image", "bytes", "url", "path", "base64")
_BARE_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/)[\w+/=\s]{40,}")  # of a PNG or a JPEG
_LIKE_AN_IMAGE = re.compile(
    r"\Adata:image/|\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|svg)\Z", re.I
)
_CONTAINER = re.compile(r"[\w./-]+(?::\d+/[\w./-]+)?(?:@sha256)?:[\w.-]+")
_SMALLER = "Scale it down: the model sees far fewer pixels anyway."


class BadImage(InputError):
    """Its own class, so that it can be told from a fault in the rest of its row."""


def data_url(source: Any, folder: Path | None) -> str:
    """Relative paths start at `folder`. Without one, no file is read."""
    source = unwrapped(source)
    data, name = _read(source, folder)
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImage(f"{name} is larger than {MAX_IMAGE_BYTES // 2**20} MB.", mend=_SMALLER)
    with _opened(data, name) as image:
        kind = "jpeg" if image.format == "MPO" else str(image.format).lower()
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def bytes_of(url: str) -> bytes:
    return base64.b64decode(url.partition(",")[2])


def pixels_of(data: bytes) -> "Image":
    """Upright, in RGB, and white where it was transparent, as a viewer would show it."""
    from PIL import Image, ImageOps

    with _opened(data, "An image") as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = image.convert("I").point(lambda value: value / 256)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")


def unwrapped(source: Any) -> Any:
    """What a content part, or a cell that `datasets` wrote, holds. None if it is empty."""
    while isinstance(source, Mapping):
        source = next((source[key] for key in _SOURCE_KEYS if source.get(key) is not None), None)
    return source


def looks_like_image(cell: Any) -> bool:
    """By its spelling alone: no file is touched."""
    source = unwrapped(cell[0] if isinstance(cell, list) and cell else cell)
    if not isinstance(source, str):
        return False
    ends = source[:20] + source[-20:].rstrip()
    return bool(_LIKE_AN_IMAGE.search(ends) or _BARE_BASE64.match(source[:80]))


def names_container(source: Any, folder: Path | None) -> bool:
    """Such as `python:3.11`, which a column called `image` may also hold."""
    if not isinstance(source, str) or len(source) > 300 or not _CONTAINER.fullmatch(source):
        return False
    is_file = folder is not None and os.path.isfile(folder / source)  # noqa: PTH113 (no error)
    return not is_file and not looks_like_image(source)


def _read(source: Any, folder: Path | None) -> tuple[bytes, str]:
    """With what errors call it."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "An image"
    if isinstance(source, str) and (source.startswith("data:") or _BARE_BASE64.fullmatch(source)):
        return _decoded(source), "An image"
    if isinstance(source, str | os.PathLike):
        name = f"The image {shorten(source, 120)}"
        return _file(os.fspath(source).strip(), folder, name), name
    return _saved(source), "An image"


def _decoded(url: str) -> bytes:
    try:
        return base64.b64decode("".join(url.rpartition(";base64,")[2].split()), validate=True)
    except ValueError:
        cause = "An image's data URL is not valid base64."
        raise BadImage(cause, mend="Write it as data:image/png;base64,…") from None


def _file(location: str, folder: Path | None, name: str) -> bytes:
    if location.startswith("file://"):
        location = unquote(location.removeprefix("file://"))
    if re.match(r"\w+://", location):
        mend = "Download it, and give its path or a data URL."
        raise BadImage(f"{name} is a URL, and nothing is fetched.", mend=mend)
    if folder is None:
        mend = "Save the rows and their images in a folder, and name that folder."
        raise BadImage(f"{name} is a path, which a dataset on the Hub may not give.", mend=mend)
    path = folder / os.path.expanduser(location)  # noqa: PTH111 (it leaves an unknown ~user alone)
    if not os.path.isfile(path):  # noqa: PTH113 (false, not an error, for a name that is too long)
        mend = f"Check its path. A relative one starts at {folder.absolute()}."
        raise BadImage(f"{name} is not a file.", mend=mend)
    try:
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        cause = f"{name} cannot be read: {error.strerror}."
        raise BadImage(cause, mend="Check its permissions.") from None


def _saved(image: Any) -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(image, Image.Image):
        mend = "Give a path, a data URL, a file's bytes or a PIL image."
        raise BadImage(f"An image is given as {shorten(repr(image), 40)}.", mend=mend)
    _check_pixels(image, "An image")
    with _explained("An image"):
        upright, saved = ImageOps.exif_transpose(image), io.BytesIO()
        fits_png = upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (upright if fits_png else upright.convert("RGB")).save(saved, "PNG", compress_level=1)
    return saved.getvalue()


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["Image"]:
    """Only its header has been read."""
    from PIL import Image

    with _explained(name), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        _check_pixels(image, name)
        yield image


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels(name) from None
    except UnidentifiedImageError:
        cause = f"{name} is damaged, or in none of the formats {', '.join(FORMATS)}."
        raise BadImage(cause, mend="Save it again in one of them.") from None
    except Exception as error:  # each decoder fails in its own way
        raise BadImage(f"{name} is damaged: {shorten(error)}", mend="Save it again.") from None


def _check_pixels(image: "Image", name: str) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(name)


def _too_many_pixels(name: str) -> BadImage:
    return BadImage(f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels.", mend=_SMALLER)
