"""A round's plan: which tasks it plays, where each would go, and what earlier rounds settled."""

import hashlib
import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.envs.data.dataset import SCENE
from burnish.envs.mixture import Member
from burnish.envs.task_images import labelled_input
from burnish.training.amending import digest
from burnish.training.screened import SIDES, Digest, Entry, Manifest, Settings, Side, Stored
from burnish.training.selection import Digester, name_of
from burnish.types import Task

DEV_SHARE = TEST_SHARE = 0.1
# An input that so many tasks share is a game's opening line, and does not make them duplicates.
_OPENING_TASKS, _OPENING_SHARE = 8, 0.05


class Pending(Stored):
    id: str
    digest: Digest
    side: Side  # if it is kept
    failed_before: bool = False


class Plan(Stored):
    """Every shard holds all of it, so merging needs neither the environment nor the model."""

    settled: Manifest
    pending: list[Pending]
    includes: list[str]  # the checksums of earlier manifests of which nothing is lost
    waiting: int  # tasks that are left for a later round

    @property
    def settings(self) -> Settings:
        return self.settled.settings

    def share(self, shard: int, shards: int) -> list[Pending]:
        return self.pending[shard - 1 :: shards]

    def identity(self) -> str:
        """Without ids, which change when rows move."""
        lists = self.settled.model_dump(exclude={"settings", "plan"}).values()
        settled = [sorted((one["digest"], one["passes"] or 0) for one in part) for part in lists]
        pending = [(one.digest, one.side) for one in self.pending]
        return digest([self.settings.model_dump(), settled, pending])


@dataclass(frozen=True)
class Round:
    plan: Plan
    tasks: dict[str, Task]  # by digest
    warnings: list[str]


def plan_round(
    member: Member, settings: Settings, earlier: Mapping[Path, Manifest], limit: int | None
) -> Round:
    pool, past = _Pool(member), _Past(earlier, settings)
    lists: dict[str, list[Entry]] = defaultdict(list)
    if settings.whole_dev:
        lists["dev"] = pool.dev

    def set_aside(name: str, one: str) -> None:
        entry = Entry(id=name, digest=one, passes=past.passes.get(one), was_in=past.sides.get(one))
        lists["skipped" if entry.passes is None else "rejected"].append(entry)

    # New tasks follow the earlier ones that they duplicate, whatever the hash says.
    taken = {pool.likeness[one]: side for one, side in past.sides.items() if one in pool.tasks}
    fresh, barred = [], 0
    for one, task in pool.tasks.items():
        name, passes = name_of(task), past.passes.get(one)
        if settings.whole_dev and one in pool.in_dev:
            continue
        side = pool.side(one, past.sides.get(one) or taken.get(pool.likeness[one]), settings)
        barred += side is None
        if side and passes is not None and settings.keeps(passes):
            lists[side].append(Entry(id=name, digest=one, passes=passes))
        elif one in past.seen:
            set_aside(name, one)
        elif side:
            fresh.append(Pending(id=name, digest=one, side=side, failed_before=one in past.failed))
    gone = [entry for one, entry in past.seen.items() if one not in pool.tasks]
    for entry in gone:  # they may come back
        set_aside(entry.id, entry.digest)
    # By digest, which draws from all over a sorted file.
    fresh.sort(key=lambda one: (one.failed_before, one.digest))
    pending = fresh[:limit]
    settled = Manifest.model_validate({"settings": settings, **lists})
    plan = Plan(
        settled=settled, pending=pending, includes=past.includes, waiting=len(fresh) - len(pending)
    )
    notes = (
        (pool.repeats, "repeat another's input, output and metadata, and count as one with it"),
        (barred, "are in no split, so that dev and train stay apart"),
        (len(gone), "of earlier rounds have changed or gone, and are in no split"),
    )
    warnings = [f"{count:,} task(s) {text}." for count, text in notes if count]
    return Round(plan, pool.tasks, past.warnings + warnings)


def environment_digest(member: Member) -> str:
    """Of what scores an attempt. Its data is left out, since each task has a digest of its own."""
    files = {Path(file) for file in member.contents.usage.files}
    code = [file.read_bytes() for file in files if file.suffix == ".py" and file.is_file()]
    digests = sorted(hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest() for text in code)
    return Digester(member.spec).of([member.spec.params, digests])


class _Pool:
    """An environment's distinct tasks."""

    def __init__(self, member: Member) -> None:
        digester, contents = Digester(member.spec), member.contents
        listed = [(digester.of_task(task), task) for task in contents.dev + contents.train]
        self.dev = [Entry(id=name_of(t), digest=one) for one, t in listed[: len(contents.dev)]]
        self.in_dev = {entry.digest for entry in self.dev}
        self.tasks: dict[str, Task] = {}
        for one, task in listed:
            self.tasks.setdefault(one, task)
        self.repeats = len(listed) - len(self.tasks)
        inputs = {one: _likeness(task, digester) for one, task in self.tasks.items()}
        counts, most = Counter(inputs.values()), max(_OPENING_TASKS, _OPENING_SHARE * len(inputs))
        self.likeness = {one: one if counts[own] > most else own for one, own in inputs.items()}
        self._held_out = {self.likeness[one] for one in self.in_dev}

    def side(self, task: str, earlier: Side | None, settings: Settings) -> Side | None:
        """None if it can be in no split."""
        likeness = self.likeness[task]
        draw = int(digest(["split", likeness])[:12], 16) / 16**12
        train, dev, test = SIDES
        if likeness in self._held_out:
            if settings.whole_dev:
                return None
            # An earlier round may have trained on it, so it is no use for judging either.
            return None if earlier == train else earlier or (test if draw < 0.5 else dev)
        if settings.whole_dev:
            return None if earlier == dev else earlier or (test if draw < TEST_SHARE else train)
        return earlier or (
            test if draw < TEST_SHARE else dev if draw < TEST_SHARE + DEV_SHARE else train
        )


class _Past:
    """What earlier manifests say. Where they disagree, the one named first is believed."""

    def __init__(self, earlier: Mapping[Path, Manifest], settings: Settings) -> None:
        self.seen: dict[str, Entry] = {}
        self.passes: dict[str, int] = {}
        self.sides: dict[str, Side] = {}
        self.failed: set[str] = set()
        self.includes: list[str] = []
        self.warnings: list[str] = []
        for path, manifest in earlier.items():
            changes = manifest.settings.differences(settings, "policy", "attempts", "threshold")
            for side, entry in (*manifest.counted(), *((None, one) for one in manifest.skipped)):
                self.seen.setdefault(entry.digest, entry)
                if last := side or entry.was_in:
                    self.sides.setdefault(entry.digest, last)
                if not changes and entry.passes is not None:
                    self.passes.setdefault(entry.digest, entry.passes)
            self.failed |= {entry.digest for entry in manifest.unscreened}
            self.includes += [] if changes else [manifest.checksum()]
            self._warn(path, changes, manifest.settings.environment != settings.environment)

    def _warn(self, path: Path, changes: Sequence[str], is_edited: bool) -> None:
        if changes:
            self.warnings.append(
                f"The tasks of {path} are skipped, but none is carried over, since it differs in "
                f"{', '.join(changes)}."
            )
        elif is_edited:
            self.warnings.append(
                f"The environment's code or params have changed since {path} was made. Its pass "
                "counts are carried over, and are out of date if the change affects scores."
            )


def _likeness(task: Task, digester: Digester) -> str:
    """The same for inputs that differ only in case or spacing."""
    asked = _folded(json.loads(digester.portable(labelled_input(task))))
    return digest([asked, task.metadata[SCENE]] if SCENE in task.metadata else asked)


def _folded(value: object) -> object:
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFC", value).split()).casefold()
    if isinstance(value, dict):
        return {key: _folded(item) for key, item in value.items()}
    return list(map(_folded, value)) if isinstance(value, list) else value
