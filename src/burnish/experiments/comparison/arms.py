"""Finds what the user named, and sorts it into arms."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from burnish.errors import InputError, shorten, suggest
from burnish.experiments.comparison import reading
from burnish.experiments.comparison.settings import differing, is_of_machine, spelled
from burnish.experiments.comparison.subject import Group, Subject
from burnish.experiments.evaluation.stored import find_evaluation
from burnish.experiments.sweeps.stored import StoredSweep, find_sweep
from burnish.invocation import command, from_here
from burnish.launch.tracking import Tracker, refresh_all
from burnish.runs.folder import RunFolder, has_run
from burnish.runs.reference import find_run

MAX_NAMED = 1000

Name = str | os.PathLike[str]
Reference = Name | Sequence[Name]  # several are the seeds of one arm


@dataclass
class Lineup:
    name: str
    groups: list[Group]  # the baseline first
    varied: list[str] = field(default_factory=list)  # by a sweep's arms


def line_up(references: Sequence[Reference], baseline: str | None) -> Lineup:
    named = [_parts(reference) for reference in references]
    if sum(map(len, named)) > MAX_NAMED:
        cause = f"More than {MAX_NAMED:,} runs and evaluations were named."
        raise InputError(cause, mend="Compare fewer at a time.")
    sweep = find_sweep(named[0][0]) if [*map(len, named)] == [1] else None
    lineup = _of_sweep(sweep) if sweep else _by_hand(named)
    lineup.groups = _baseline_first(lineup.groups, baseline)
    return lineup


def _parts(reference: Reference) -> list[str]:
    """A run's own name may have commas in it."""
    if not isinstance(reference, str | os.PathLike):
        return [os.fspath(part) for part in reference] or [""]
    whole = os.fspath(reference)
    run = whole.partition("/step-")[0]
    is_one = os.path.lexists(run) or has_run(run)
    return [whole] if is_one or find_sweep(whole) else whole.split(",")


def _of_sweep(sweep: StoredSweep) -> Lineup:
    groups = [_finished(name, runs) for name, runs in sweep.arms().items()]
    if len(groups) < 2:
        mend = "Add an arm, or name its runs to set its seeds against each other."
        raise InputError(f"The sweep {sweep.name!r} has only one arm.", mend=mend)
    reading.settle_task_digests([one for group in groups for one in group.subjects])
    return Lineup(sweep.name, groups, sweep.varied)


def _finished(name: str, runs: Sequence[RunFolder]) -> Group:
    group = Group(name, [])
    refresh_all(runs)
    for run in runs:
        try:
            if why := reading.why_unfinished(run):
                group.left_out[run.name] = why
            else:
                group.subjects.append(reading.of_run(run))
        except InputError as error:
            group.left_out[run.name] = f"cannot be read ({shorten(error.cause).rstrip('.')})"
    return group


def _by_hand(named: Sequence[Sequence[str]]) -> Lineup:
    given = [list(map(_subject, parts)) for parts in named]
    if any(one.member.kind == "evaluation" for own in given for one in own):
        given = [list(map(reading.as_evaluation, own)) for own in given]
    subjects = [subject for own in given for subject in own]
    if len(given) < 2:
        mend = "Name two or more runs or evaluations, with spaces between them, or one sweep."
        raise InputError("There is nothing to compare with.", mend=mend)
    _tell_apart(subjects)
    reading.settle_task_digests(subjects)
    sorted_in = given if len(subjects) > len(given) else _by_recipe(subjects)
    names = [_common_name(own) for own in sorted_in]
    groups = [
        Group(name if names.count(name) == 1 else _listed(own), own)
        for name, own in zip(names, sorted_in, strict=True)
    ]
    for group in groups:
        _refuse_repeats(group)
    return Lineup(shorten(" and ".join(group.name for group in groups)), groups)


def _subject(reference: str) -> Subject:
    if stored := find_evaluation(reference):
        return reading.of_evaluation(stored)
    at_step = re.fullmatch(r"(.+?)(?:/checkpoints)?/step-(\d{1,10})/?", reference)
    name = at_step[1] if at_step else reference
    if Path(name).name == "adapter" and RunFolder(Path(name).parent).exists():
        name = str(Path(name).absolute().parent)
    try:
        run = find_run(name)
    except InputError as error:
        raise _explained(name, error) from None
    Tracker(run).refresh()
    return reading.of_run(run, int(at_step[2]) if at_step else None)


def _explained(reference: str, error: InputError) -> InputError:
    if not error.cause.startswith("There is no"):
        return error
    if find_sweep(reference):
        cause = f"The sweep {shorten(reference)!r} cannot be compared with anything else."
        return InputError(cause, mend="Name it alone, or name its runs.")
    if reference.endswith(".toml") and os.path.lexists(reference):
        launch = command("sweep", reference, "--launch")
        mend = f"For a sweep, start it with `{launch}`. For a config, name its run."
        return InputError(f"No sweep was launched from {shorten(reference)}.", mend=mend)
    cause = f"There is no run, evaluation or sweep {shorten(reference)!r}."
    return InputError(cause, where=error.where, mend=error.mend)


def _tell_apart(subjects: Sequence[Subject]) -> None:
    """Those of the same name go by their places."""
    seen = Counter((one.member.path.resolve(), one.member.step) for one in subjects)
    names = Counter(subject.name for subject in subjects)
    for member in (subject.member for subject in subjects):
        if seen[member.path.resolve(), member.step] > 1:
            raise InputError(f"{shorten(member.name)} is named twice.", mend="Name it once.")
        if names[member.name] > 1 and member.kind == "run":
            member.name = str(from_here(member.path.parent / member.name))
        elif names[member.name] > 1:
            member.name = f"{member.name} #{member.path.name[-6:]}"


def _by_recipe(subjects: list[Subject]) -> list[list[Subject]]:
    """Those that differ only in their seeds form an arm, unless that would leave only one."""
    apart = differing([Group(subject.name, [subject]) for subject in subjects])
    keys = [one.key for one in apart if one.key != "seed" and one.role != "incidental"]
    recipe = [key for key in keys if not is_of_machine(key, subjects)]

    def by(chosen: Sequence[str]) -> Callable[[Subject], Hashable]:
        return lambda one: tuple(spelled(one.settings.get(key)) for key in chosen)

    groups = _split([subjects], by(recipe))
    by_name = _split(groups, _stem)
    if len(groups) == 1 and all(len(group) > 1 for group in by_name):
        groups = by_name  # a1 a2 b1 b2
    # A seed that comes up again was run again, perhaps elsewhere.
    for finer in (by(keys), by(["hardware.host"]), lambda one: one.member.path.parent, _stem, id):
        groups = _split(groups, finer, only=_repeats_a_seed)
    if len(groups) == 1:
        groups = _split(groups, by(keys))
    groups = _split(groups, id) if len(groups) == 1 else groups
    return sorted(groups, key=lambda group: subjects.index(group[0]))


def _split(
    groups: list[list[Subject]],
    by: Callable[[Subject], Hashable],
    only: Callable[[list[Subject]], bool] | None = None,
) -> list[list[Subject]]:
    parts: dict[Hashable, list[Subject]] = {}
    for place, group in enumerate(groups):
        is_split = only is None or only(group)
        for subject in group:
            parts.setdefault((place, is_split and by(subject)), []).append(subject)
    return list(parts.values())


def _repeats_a_seed(subjects: list[Subject]) -> bool:
    return len({subject.draw for subject in subjects}) < len(subjects)


def _refuse_repeats(group: Group) -> None:
    if _repeats_a_seed(group.subjects):
        raise InputError(
            f"Two of {shorten(_listed(group.subjects))} have the same seed.",
            mend="Only other seeds are further evidence. Give them as arms, with spaces between.",
        )


def _common_name(subjects: Sequence[Subject]) -> str:
    if len(subjects) == 1:
        return subjects[0].name
    stems = set(map(_stem, subjects))
    return stems.pop() if len(stems) == 1 and all(stems) else _listed(subjects)


def _stem(subject: Subject) -> str:
    """`small-seed1` gives `small`, and an evaluation's `small-1 on test` gives `small on test`."""
    return re.sub(r"[-_. =]*((?<![a-z])s|seed)?[-_. =]*\d+(?=( on \w+)?$)", "", subject.name)


def _listed(subjects: Sequence[Subject]) -> str:
    return ",".join(subject.name for subject in subjects)


def _baseline_first(groups: list[Group], name: str | None) -> list[Group]:
    by_name = {one.name: group for group in groups for one in group.subjects}
    by_name |= {group.name: group for group in groups}
    if name is not None and name not in by_name:
        mend = shorten(suggest(name, (group.name for group in groups)), 300)
        raise InputError(f"There is no arm {shorten(name)!r}.", where="--baseline", mend=mend)
    first = groups[0] if name is None else by_name[name]
    if not first.subjects:
        reasons = "; ".join(f"{run} {why}" for run, why in first.left_out.items())
        raise InputError(
            f"The baseline, {first.name}, has no finished run: {shorten(reasons, 300)}.",
            mend="Let the sweep finish, or choose another arm with --baseline.",
        )
    return [first, *(group for group in groups if group is not first)]
