"""Reads Parquet, as the values that the same rows would have in JSON."""

import json
import math
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

from burnish.envs.data.names import CONVERSATIONS, IMAGES, STRUCTURED, fold, folded
from burnish.envs.data.reading import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    TOO_LONG,
    TOO_MANY,
    USE_A_PART,
    Reading,
    Records,
)
from burnish.envs.data.values import parse_cell
from burnish.errors import InputError, shorten
from burnish.messages import is_message

_BATCH_ROWS = 128  # few, because one long value that is stored once may be in every row

Convert = Callable[[Any], Any]


def read_parquet(reading: Reading) -> Records:
    import pyarrow
    import pyarrow.parquet

    reading.unit = ", row "
    try:
        with pyarrow.parquet.ParquetFile(reading.path) as file:
            yield from _rows(reading, file)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if "too deeply nested" in str(error):
            raise reading.error(None, TOO_DEEP, "Flatten or drop that column.") from None
        cause = f"The Parquet file is damaged or cut short: {shorten(error, 150)}"
        raise reading.error(None, cause, "Save or download it again.") from None


def name_labels(labels: dict[str, list[str]], row: dict[str, Any]) -> None:
    """`datasets` stores a class as its number, and -1 where it is withheld."""
    for column, names in labels.items():
        value = row.get(column)
        if isinstance(value, str) and value not in names and value.removeprefix("-").isdecimal():
            value = int(value[:20])
        if isinstance(value, int) and value < len(names):
            row[column] = names[value] if value >= 0 else None


def _rows(reading: Reading, file: Any) -> Records:
    _check_size(reading, file.metadata)
    schema = file.schema_arrow
    for name, count in Counter(schema.names).items():
        if count > 1:
            cause = f"The file has {count} columns called {shorten(name)!r}."
            raise reading.error(None, cause, "Rename or delete all but one.")
    fields = [field for field in schema if not field.name.startswith("__index_level_")]
    converters = [
        (field.name, _Column(reading, field.name).converter(field.type)) for field in fields
    ]
    converters = [(name, convert) for name, convert in converters if convert is not _unchanged]
    labels, number, unpacked = _labels(schema), 0, 0
    names = [field.name for field in fields]
    for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
        if (unpacked := unpacked + batch.nbytes) > MAX_UNPACKED_BYTES:
            raise reading.error(None, TOO_LARGE, USE_A_PART)
        if batch.nbytes > MAX_ROW_CHARACTERS:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                    raise reading.error(number + index + 1, TOO_LONG, "Shorten or delete it.")
        for row in batch.to_pylist():
            number += 1
            try:
                for name, convert in converters:
                    row[name] = convert(row[name])
            except InputError as error:
                raise reading.error(number, error.cause, error.mend) from None
            name_labels(labels, row)
            if any(value is not None for value in row.values()):
                yield number, row


def _check_size(reading: Reading, metadata: Any) -> None:
    if metadata.num_rows > MAX_ROWS:
        raise reading.error(None, TOO_MANY, USE_A_PART)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    if sum(group.total_byte_size for group in groups) > MAX_UNPACKED_BYTES:
        raise reading.error(None, TOO_LARGE, USE_A_PART)


def _labels(schema: Any) -> dict[str, list[str]]:
    """The class names that `datasets` leaves in a file that it writes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        return {
            column: list(feature["names"])
            for column, feature in features
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


class _Column:
    """Makes, once for a column's type, the function that turns its values into plain ones."""

    def __init__(self, reading: Reading, name: str) -> None:
        self._reading, self._name = reading, name

    def converter(self, kind: Any, depth: int = 1) -> Convert:
        convert = self._for_values(kind, depth)
        if convert is _unchanged:
            return convert
        return lambda value: None if value is None else convert(value)

    def _for_values(self, kind: Any, depth: int) -> Convert:
        from pyarrow import types

        if kind.num_fields and depth >= MAX_NESTING:
            raise self._reading.error(None, TOO_DEEP, f"Flatten or drop {self._name!r}.")
        if extension := getattr(kind, "extension_name", None):
            return self._json if extension == "arrow.json" else self._extension(kind, depth)
        if types.is_dictionary(kind):
            return self._for_values(kind.value_type, depth)
        if types.is_struct(kind):
            inner = {field.name: self.converter(field.type, depth + 1) for field in kind}
            return lambda value: self._unpadded({key: inner[key](value[key]) for key in inner})
        if types.is_map(kind):
            key, item = (self.converter(k, depth + 1) for k in (kind.key_type, kind.item_type))
            return lambda pairs: {str(key(k)): item(v) for k, v in pairs}
        if kind.num_fields:
            each = self.converter(kind.value_type, depth + 1)
            return each if each is _unchanged else lambda values: list(map(each, values))
        if types.is_floating(kind):
            return _float32 if types.is_float32(kind) else _float
        if types.is_decimal(kind):
            return lambda value: f"{value:f}"  # as text, since a float would lose 1.10's zero
        if types.is_temporal(kind):
            return str if types.is_duration(kind) else lambda value: value.isoformat()
        return self._text_or_image if "binary" in str(kind) else _unchanged

    def _extension(self, kind: Any, depth: int) -> Convert:
        is_uuid = kind.extension_name == "arrow.uuid"
        return str if is_uuid else self._for_values(kind.storage_type, depth)

    def _unpadded(self, value: dict[str, Any]) -> dict[str, Any]:
        """Parquet gives each object of a column every key that any of them has."""
        kept = {key: item for key, item in value.items() if item is not None}
        expected = fold(self._name) in folded(*STRUCTURED, *IMAGES) or is_message(value)
        if len(kept) < len(value) and not expected:
            note = f"Null keys in {self._name!r} are left out: Parquet stores missing keys as null."
            self._reading.note(f"nulls in {self._name}", None, note)
        return kept

    def _json(self, text: str) -> Any:
        return parse_cell(text, self._name)

    def _text_or_image(self, data: bytes) -> str | bytes:
        try:
            return data.decode()
        except UnicodeDecodeError:
            if fold(self._name) in (*IMAGES, *CONVERSATIONS):
                return data
            cause = f"The column {self._name!r} holds bytes that are not UTF-8 text."
            raise InputError(cause, mend="Drop it. If it holds images, call it `image`.") from None


def _unchanged(value: Any) -> Any:
    return value


def _float(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _float32(value: float) -> float | None:
    """The number that was saved: 0.1, and not 0.10000000149."""
    stored = struct.pack("f", value)
    for digits in (6, 7, 8):
        short = float(f"{value:.{digits}g}")
        if abs(short) < 3.4e38 and struct.pack("f", short) == stored:
            return _float(short)
    return _float(value)
