"""Names the shards of a screening, and checks that a set of them makes one whole."""

import glob
from collections.abc import Sequence
from pathlib import Path

from burnish.errors import InputError, shorten
from burnish.experiments.screening.journal import Header, Progress
from burnish.experiments.screening.plan import Plan


def progress_path(manifest: Path, shard: tuple[int, int] | None) -> Path:
    """With no suffix of a data file, since it may lie in an environment's folder."""
    return manifest.with_suffix(f".shard-{shard[0]}-of-{shard[1]}" if shard else ".progress")


def shards_beside(manifest: Path) -> list[Path]:
    pattern = f"{glob.escape(manifest.stem)}.shard-*-of-*"
    if found := sorted(manifest.parent.glob(pattern)):
        return found
    raise InputError(
        "There are no shards to merge.",
        where=str(manifest.parent / pattern),
        mend="Make them with --shard I/N. If they lie elsewhere, name their files.",
    )


def read_shards(paths: Sequence[Path]) -> tuple[Plan, list[Progress]]:
    """In their order."""
    found: dict[int, tuple[Path, Header, Progress]] = {}
    for path in paths:
        progress = Progress.read(path)
        if not (header := progress.header):
            raise InputError("The shard is empty.", where=str(path), mend="Screen it again.")
        if found:
            _check_alike(*next(iter(found.values()))[:2], path, header)
        name = f"{header.shard}/{header.shards}"
        if header.shard in found:
            cause = f"Shard {name} is there twice: also in {found[header.shard][0]}."
            raise InputError(cause, where=str(path), mend="Merge only one of the two.")
        if not progress.is_finished:
            raise InputError(
                f"Shard {name} is not finished, or has lost lines.",
                where=str(path),
                mend=f"Wait for it, or resume it with --shard {name}.",
            )
        found[header.shard] = (path, header, progress)
    path, header, _ = next(iter(found.values()))
    numbers = range(1, header.shards + 1)
    if missing := [f"{n}/{header.shards}" for n in numbers if n not in found]:
        raise InputError(
            f"{len(missing):,} of {header.shards:,} shards are missing: "
            f"{shorten(', '.join(missing))}.",
            where=str(path.absolute().parent),
            mend=f"Copy their files here, or screen them, as with --shard {missing[0]}.",
        )
    return found[1][1].plan, [found[n][2] for n in numbers]


def _check_alike(first_path: Path, first: Header, path: Path, header: Header) -> None:
    changes = first.plan.settings.differences(header.plan.settings)
    if first.shards != header.shards:
        changes.append(f"the number of shards ({first.shards} and {header.shards})")
    if not changes and first.plan.identity() != header.plan.identity():
        changes.append("their tasks: the data, --limit or --after")
    if changes:
        raise InputError(
            f"The shards {first_path.name} and {path.name} differ in {', '.join(changes)}.",
            where=str(path),
            mend="Screen all shards with one config and the same options, and remove any others.",
        )
