"""Takes a run that exists to its end: launches it, or attaches to it, and follows it."""

from collections.abc import Callable
from contextlib import suppress

from burnish.config.schema import Config
from burnish.envs.mixture import check_needs
from burnish.errors import InputError, RunError
from burnish.invocation import command
from burnish.launch.inline import InlineLauncher
from burnish.launch.launcher import Launcher
from burnish.launch.local import LocalLauncher
from burnish.runs.folder import VERDICT_FILE, Record, RunFolder
from burnish.runs.following import LogReader, wait_for_the_end
from burnish.runs.locks import Lock
from burnish.runs.reference import reference_to
from burnish.runs.status import RunStatus, state_of, status_of
from burnish.training.amending import store
from burnish.training.progress import Say
from burnish.training.verdict import Verdict

LAUNCHERS: dict[str, Callable[[Callable[[], None]], Launcher]] = {
    "local": lambda show_log: LocalLauncher(),
    "inline": InlineLauncher,
}


class Launching:
    """One command's dealings with a run. Leaving its block stops a run that it did not detach."""

    def __init__(self, run: RunFolder, config: Config, detach: bool, say: Say) -> None:
        if detach and config.launcher.kind == "inline":
            raise InputError(
                "An inline run cannot be detached.", key="launcher.kind", mend="Remove the key."
            )
        self._run, self._config, self._detach, self._say = run, config, detach, say
        self._log = LogReader(run, without_error=True)
        self.launcher = LAUNCHERS[config.launcher.kind](self._show_log)

    def __enter__(self) -> "Launching":
        return self

    def __exit__(self, *_: object) -> None:
        self.launcher.close()

    def claim(self) -> Lock | None:
        """None if it is running. One that is stopping is waited for."""
        run = self._run
        with run.writing():
            while not (claim := run.claim()):
                if not (run.is_asked_to_stop() or run.state() in ("done", "failed", "cancelled")):
                    return None
                wait_for_the_end(run, patience=0.2)
        return claim

    def launch(self, claim: Lock, manifest: Record | None = None) -> Verdict | RunStatus:
        """`manifest` replaces the stored one."""
        run = self._run
        with claim:
            check_needs(self._config)
            with run.writing():
                run.submit(self._config.launcher.kind)
                if manifest and manifest != run.manifest():
                    store(run, manifest)
            self._log.new_lines()
            self.launcher.start(run, claim, self._detach)
        if self._detach:
            return status_of(run)
        try:
            return self._follow()
        except KeyboardInterrupt:
            with suppress(OSError):
                run.ask_to_stop()
                for line in self._log.until_the_end():
                    self._say(line)
            raise

    def attach(self) -> Verdict | RunStatus:
        run = self._run
        if self._detach:
            self._say("This run is already going.")
            return status_of(run)
        try:
            self._say("This run is already going. Following it; Ctrl-C leaves it running.")
            self._log.new_lines()
            return self._follow()
        except KeyboardInterrupt:
            if not run.is_claimed():
                raise
            hint = command("runs", "cancel", reference_to(run.path))
            raise KeyboardInterrupt(f"The run goes on. To stop it: {hint}") from None

    def _follow(self) -> Verdict:
        for line in self._log.until_the_end():
            self._say(line)
        state, error, _ = state_of(self._run)
        if verdict := stored_verdict(self._run):
            return verdict
        if state == "cancelled" and self._config.launcher.kind == "inline":
            raise KeyboardInterrupt
        mend = "The same command resumes it."
        raise error or RunError(f"The run was {state}.", where=str(self._run.path), mend=mend)

    def _show_log(self) -> None:
        for line in self._log.new_lines():
            self._say(line)


def stored_verdict(run: RunFolder) -> Verdict | None:
    """None unless the run is done, and its result is all there."""
    with suppress(InputError, TypeError, ValueError):
        if run.state() == "done" and run.has_adapter():
            place = {"name": run.name, "adapter": run.adapter.absolute()}
            return Verdict.model_validate(run.read(VERDICT_FILE) | place)
    return None
