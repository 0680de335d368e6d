"""Finds the train, dev and test files of a folder."""

from pathlib import Path

from burnish.envs.data.names import OTHER_SUFFIXES, SUFFIXES, fold, split_named, trim
from burnish.errors import InputError, shorten


def data_files(folder: Path) -> list[Path]:
    """Those in the folder and in its dataset/, with the ones that only look like data."""
    entries = list(folder.glob("*"))
    inner = [file for entry in entries if fold(entry.name) == "dataset" for file in entry.glob("*")]
    return sorted(file for file in entries + inner if _looks_like_data(file))


def split_files(folder: Path, candidates: list[Path]) -> dict[str, Path]:
    found = {}
    for split in ("train", "dev", "test"):
        files = [file for file in candidates if _split_of(file) == split]
        files = [file for file in files if _suffixes(file)[-1] in SUFFIXES] or files
        if len(files) > 1:
            raise InputError(
                f"Two files could be the {split} split: {files[0]} and {files[1]}.",
                where=str(folder),
                mend="Keep one of them.",
            )
        if files:
            found[split] = files[0]
    if "train" not in found:
        others = shorten(", ".join(file.name for file in candidates))
        raise InputError(
            f"The folder {folder} has no train.jsonl, train.csv or other train file"
            + (f", only {others}." if others else "."),
            key="environment.id",
            mend="These look like Harbor tasks. Put harbor: before the path."
            if any(any(folder.glob("*/" * depth + "task.toml")) for depth in range(3))
            else "Add one, there or in dataset/, or name the data file itself.",
        )
    return found


def _looks_like_data(file: Path) -> bool:
    if file.name.startswith((".", "~$")):  # what macOS and Excel leave beside a file
        return False
    suffixes = _suffixes(file)
    if suffixes[-1:] == [".txt"]:  # Notepad adds it, and Windows hides it
        suffixes.pop()
    return bool(suffixes) and suffixes[-1] in SUFFIXES + OTHER_SUFFIXES


def _split_of(file: Path) -> str | None:
    """train.csv and train.csv.gz are train files. train.old.csv is not."""
    known = (*SUFFIXES, *OTHER_SUFFIXES, ".txt")
    plain = all(suffix in known for suffix in _suffixes(file))
    return split_named(file.name.partition(".")[0]) if plain else None


def _suffixes(file: Path) -> list[str]:
    return [trim(suffix).lower() for suffix in file.suffixes]
