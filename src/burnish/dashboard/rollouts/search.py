"""Finds a page's groups, reading no further than it needs and for no longer than a moment.

What a search has learnt of each step is remembered, so the same request carries on from there.
"""

import heapq
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from burnish.dashboard.rollouts.episodes import StepFile
from burnish.dashboard.rollouts.filters import Digest, Filters, digests_of

PAGE_SIZE = 10  # groups
SECONDS_A_REQUEST = 0.3
_SEARCHES_KEPT, _DIGEST_BYTES_KEPT, _BYTES_BESIDE_TEXT = 16, 128 * 2**20, 300


class Hit(NamedTuple):
    """A group. Hits sort in the order of the page."""

    rank: float
    age: int
    group: int
    step: int


class Tally(NamedTuple):
    """What one search found in one step."""

    file: StepFile
    hits: list[Hit]
    matches: int
    episodes: int
    damaged: int


@dataclass(frozen=True)
class Findings:
    hits: list[Hit]  # on the page
    has_more: bool
    is_final: bool  # or else time ran out, and the same request will get further
    steps: int  # that the filters cover
    read: list[Tally]  # those of them that have been searched, in order
    known: dict[int, Tally]  # by step, with any that were searched under another range

    def total(self, figure: str) -> int:
        return sum(getattr(tally, figure) for tally in self.read)

    @property
    def groups(self) -> int:
        return sum(len(tally.hits) for tally in self.read)


def search(
    run: Path, files: Sequence[StepFile], filters: Filters, is_patient: bool = False
) -> Findings:
    """A page that is already open can be patient, which spares drawing it so often."""
    deadline = time.monotonic() + SECONDS_A_REQUEST * (3 if is_patient else 1)
    tallies = _tallies(run, filters.but(from_step=None, to_step=None))
    known = {one.step: t for one in files if (t := tallies.get(one.step)) and t.file == one}
    covered = [file for file in files if filters.covers(file.step)]
    needs_all, wanted = filters.picks_episodes or filters.is_ranked, filters.page * PAGE_SIZE
    read: list[Tally] = []
    hits: list[Hit] = []
    is_late = False
    for file in covered if filters.order == "oldest" else reversed(covered):
        if len(hits) > wanted and not needs_all:
            is_final = True
            break
        if file.step not in known:
            if is_late:
                is_final = False
                break
            known[file.step] = tallies[file.step] = _tally(file, filters)
            is_late = time.monotonic() > deadline
        read.append(known[file.step])
        hits += read[-1].hits
    else:
        is_final = True
    page = heapq.nsmallest(wanted, hits)[wanted - PAGE_SIZE :]
    return Findings(page, len(hits) > wanted, is_final, len(covered), read, known)


@lru_cache(_SEARCHES_KEPT)
def _tallies(run: Path, filters: Filters) -> dict[int, Tally]:
    """By step. Whoever asks fills it in."""
    return {}


def _tally(file: StepFile, filters: Filters) -> Tally:
    step, age = _digested.of(file), file.step if filters.order == "oldest" else -file.step
    hits, matches = [], 0
    for number, group in step.groups.items():
        if passing := filters.passing(group):
            hits.append(Hit(min(map(filters.rank, passing)), age, number, file.step))
            matches += len(passing)
    return Tally(file, hits, matches, sum(map(len, step.groups.values())), step.damaged)


class _Step(NamedTuple):
    groups: dict[int, list[Digest]]
    damaged: int
    size: int


class _Digested:
    """The steps that were read last, so that the next search need not parse them."""

    def __init__(self) -> None:
        self._steps: OrderedDict[StepFile, _Step] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def of(self, file: StepFile) -> _Step:
        if step := self._steps.get(file):
            return step
        episodes, damaged = file.read()
        groups = {number: digests_of(group) for number, group in episodes.items()}
        digests = [one for group in groups.values() for one in group]
        texts = {id(text): text for one in digests for text in (one.replies, one.context)}
        size = _BYTES_BESIDE_TEXT * (len(digests) + 2) + sum(map(sys.getsizeof, texts.values()))
        step = _Step(groups, damaged, size)
        with self._lock:
            if self._steps.setdefault(file, step) is step:
                self._size += size
            while self._size > _DIGEST_BYTES_KEPT:
                self._size -= self._steps.popitem(last=False)[1].size
        return step


_digested = _Digested()
