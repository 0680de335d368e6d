"""`burnish.train`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO, overload

from burnish.api.checking import ConfigLike
from burnish.api.launching import Launching, stored_verdict
from burnish.api.preparing import check_new, create, preview_frozen, preview_new
from burnish.blocking import run_blocking
from burnish.client.login import current
from burnish.config.schema import section_of
from burnish.config.source import ConfigSource
from burnish.display.progress import showing_progress
from burnish.display.reports import show
from burnish.envs.frozen.freezing import edited_sources
from burnish.envs.frozen.members import place_of
from burnish.envs.mixture import locate_members, named
from burnish.envs.published import published_name
from burnish.errors import InputError, shorten
from burnish.invocation import command, from_here
from burnish.launch.earlier import edited_files, ended_empty, frozen_environments, source_of
from burnish.launch.plan import with_its_job
from burnish.launch.tracking import Tracker
from burnish.runs.checkpoints import is_out_of_patience
from burnish.runs.folder import Record, RunFolder
from burnish.runs.locks import one_at_a_time
from burnish.runs.status import RunStatus, status_of
from burnish.training.amending import amended, binding, describe, differences, different_job
from burnish.training.borrowing import changed_origins
from burnish.training.preview import Preview
from burnish.training.progress import Say
from burnish.training.verdict import Verdict

Result = Verdict | Preview | RunStatus


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: Literal[False] = False,
    detach: Literal[False] = False,
    launch: bool = False,
    skip_check: bool = False,
    quiet: bool = False,
) -> Verdict: ...


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: Literal[True],
    skip_check: bool = False,
    quiet: bool = False,
) -> Preview: ...


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    detach: Literal[True],
    launch: bool = False,
    skip_check: bool = False,
    quiet: bool = False,
) -> RunStatus: ...


def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    detach: bool = False,
    launch: bool = False,
    skip_check: bool = False,
    quiet: bool = False,
) -> Result:
    """Train the run that a config describes, and say whether the model got better.

    A run of that name and config is resumed, or followed if it is going, or reported if it is done.

    Args:
        config: A TOML file, or a dict of the same shape.
        name: The run's name. By default the file's stem, or for a dict the environment's, or
            the environments' names joined with +.
        overrides: Values that replace the config's, such as `{"train.max_steps": 20}`.
        dry_run: Check everything and return the plan, without loading weights or making a run.
        detach: Return the run's status as soon as it is launched, and leave it going.
        launch: Start the job on SLURM, Ray or Modal. Without it, these launchers start nothing,
            and the plan is returned as by `dry_run`.
        skip_check: Train without checking the environment first.
        quiet: Print nothing.

    Raises:
        InputError: The config, data or model cannot be used. No run was made.
        RunError: The environment failed its check, or the run stopped without a usable adapter.
    """
    stream = None if quiet else sys.stdout
    options = Options(dry_run, detach, skip_check, launch)
    result = carry_out(config, name, overrides or {}, options, stream)
    if not quiet:
        show(result, sys.stdout)
    return result


@dataclass(frozen=True)
class Options:
    dry_run: bool
    detach: bool
    skip_check: bool
    launch: bool = False


def carry_out(
    config: ConfigLike,
    name: str | None,
    overrides: Mapping[str, Any],
    options: Options,
    progress_to: TextIO | None,
) -> Result:
    if options.dry_run and options.detach:
        raise InputError("A dry run starts nothing that could be detached.", mend="Choose one.")
    if options.dry_run and options.launch:
        raise InputError("A dry run launches nothing.", mend="Choose one.")
    source = ConfigSource.read(config, overrides)
    with source.locating_errors(), showing_progress(progress_to) as say:
        name = _default_name(source) if name is None else name
        if login := current():
            from burnish.api.remote.training import train as train_there

            return train_there(login, source, RunFolder.named(name).name, options, say)
        request = _Request(source, name, options, say)
        return request.preview() if options.dry_run else request.train()


def check_ahead(config: Path, name: str, skip_check: bool, say: Say) -> Verdict | None:
    """Raises what can be known without the model. Gives the verdict if no work is left."""
    source = ConfigSource.read(config, {})
    with source.locating_errors():
        return _Request(source, name, Options(False, False, skip_check), say).check_ahead()


def _default_name(source: ConfigSource) -> str:
    if source.path:
        return source.path.stem
    config = source.load()
    names = (
        name or published_name(one.id) or locate_members(config, source.folder)[name].name
        for name, one in config.members.items()
    )
    return "+".join(names)[:100]


class _Request:
    """Decides what a config means for whatever already has its name."""

    def __init__(self, source: ConfigSource, name: str, options: Options, say: Say) -> None:
        self._source, self._options, self._say = source, options, say
        self._config = source.load()
        self._run = RunFolder.named(name)
        self._run.check_not_foreign()
        self._may_start = options.launch or not self._config.launcher.is_remote

    def preview(self) -> Preview:
        Tracker(self._run, self._say).refresh()
        return with_its_job(self._config, self._preview)

    def check_ahead(self) -> Verdict | None:
        if self._is_new():
            run_blocking(check_new(self._source, self._run, self._options.skip_check, self._say))
            return None
        self._amended()
        self._edits()
        result = self.train() if self._finished() else None
        return result if isinstance(result, Verdict) else None

    def _preview(self) -> Preview:
        run, say = self._run, self._say
        if self._is_new():
            return run_blocking(preview_new(self._source, run, self._options.skip_check, say))
        finished = ["This run has finished, so nothing is left to do."] * bool(self._finished())
        return run_blocking(preview_frozen(run, self._amended(), self._edits() + finished, say))

    def train(self) -> Result:
        run, options = self._run, self._options
        with Launching(run, self._config, options.detach, self._say) as launching:
            if self._is_new():
                if not self._may_start:
                    return self.preview()
                launching.check_platform()
                with one_at_a_time(run.path):
                    steps = (options.skip_check, launching.launcher, options.detach, self._say)
                    claim = self._is_new() and run_blocking(create(self._source, run, *steps))
                if claim:
                    return launching.launch(claim)
            warnings = self._edits()
            for warning in warnings:
                self._say(f"warning: {warning}")
            result = self._go_on(launching)
        if isinstance(result, Verdict):
            result.warnings += warnings
        return result

    def _go_on(self, launching: Launching) -> Result:
        run = self._run
        self._amended()
        if verdict := self._finished():
            self._say("This run has finished. Raise max_steps or epochs to extend it.")
            if changes := differences(run.manifest(), self._config):
                self._say(f"warning: it is too late for these to act:{describe(changes)}")
            return status_of(run) if self._options.detach else verdict
        if claim := launching.claim():
            with claim:  # all that was read before it may be out of date
                if self._may_start and not self._finished():
                    return launching.launch(claim, self._amended())
            return self._go_on(launching) if self._finished() else self.preview()
        if changes := differences(run.manifest(), self._config):
            raise InputError(
                f"The run {run.name!r} is going, and cannot change meanwhile:{describe(changes)}",
                where=str(run.path),
                mend=f"Wait for it, or stop it first: {command('runs', 'cancel', run.name)}",
            )
        return launching.attach()

    def _is_new(self) -> bool:
        run = self._run
        if not run.exists():
            return True
        changes = differences(run.manifest(), self._config)
        is_edited = any(map(self._edited_files, self._frozen())) or changed_origins(run.manifest())
        return bool(binding(changes) or is_edited) and ended_empty(run)

    def _finished(self) -> Verdict | None:
        """The verdict, unless more is asked for."""
        verdict, planned = stored_verdict(self._run), self._run.manifest()["steps"]
        if verdict is None or self._amended()["steps"] == planned:
            return verdict
        if is_out_of_patience(self._run, self._config.eval.patience):
            changes = differences(self._run.manifest(), self._config)
            raise different_job(
                self._run, changes, "It ran out of patience, and would stop at once. "
            )
        return None

    def _amended(self) -> Record:
        return amended(self._run, self._run.manifest(), self._config, self._source.folder)

    def _frozen(self) -> dict[str, Record]:
        """The run's environments that the config still names."""
        records = frozen_environments(self._run.manifest())
        return {name: records[name] for name in self._config.every_member if name in records}

    def _edited_files(self, name: str) -> list[str]:
        return edited_files(
            self._run, name, self._config.every_member[name].id, self._source.folder
        )

    def _place(self, name: str) -> Path:
        return source_of(self._config.every_member[name].id, self._source.folder)

    def _edits(self) -> list[str]:
        """Warnings. Where the run's own sources are intact, these are another project's."""
        changed = [str(from_here(path)) for path in changed_origins(self._run.manifest())]
        for name, frozen in self._frozen().items():
            if not (edited := self._edited_files(name)):
                continue
            if not edited_sources(frozen, place_of(name, self._run.path)):
                places = (frozen["origin"], self._place(name).absolute())
                raise different_job(self._run, {f"{section_of(name)}.id": places})
            changed.append(named(name, shorten(", ".join(edited))))
        return [
            f"{files} changed after this run was created. The run uses its frozen copy. To train "
            "on the new version, give it another name, with --name."
            for files in changed
        ]
