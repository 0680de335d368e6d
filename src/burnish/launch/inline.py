"""Runs the worker in the caller's own process, where a debugger or a profiler can see it."""

from collections.abc import Callable
from dataclasses import dataclass

from burnish.runs.attempts import begin_attempt, end_run, write_receipt
from burnish.runs.folder import RunFolder
from burnish.runs.locks import Lock


@dataclass(frozen=True)
class InlineLauncher:
    """There is one attempt, and no supervisor."""

    on_log: Callable[[], None]

    def warm_up(self) -> None:
        pass

    def start(self, run: RunFolder, claim: Lock, detach: bool) -> None:
        from burnish.training.attempt import make_attempt

        def say(line: str) -> None:
            run.log(line)
            self.on_log()

        attempt = begin_attempt(run)
        ending = make_attempt(run, attempt, say)
        write_receipt(run, attempt, ending)
        end_run(run, ending)

    def close(self) -> None:
        pass
