"""A Weights & Biases run, which gets the config and the numbers, and nothing about the machine."""

from collections.abc import Callable

from wandb import Settings, init, teardown

from burnish.redaction import redact
from burnish.runs.folder import MANIFEST_FILE, RunFolder
from burnish.sinks.points import Point

_PROGRESS = "wandb/first-unsent.json"


class Sink:
    def __init__(
        self,
        run: RunFolder,
        say: Callable[[str], None],
        project: str,
        entity: str | None,
        run_name: str | None,
    ) -> None:
        self._folder, manifest = run, run.read(MANIFEST_FILE)
        self._run = init(
            project=project,
            entity=entity,
            name=run_name or run.path.name,
            id=manifest["id"],
            resume="allow",
            config=redact(manifest["config"]),
            dir=run.path,
            settings=Settings(
                console="off",
                save_code=False,
                disable_code=True,
                disable_git=True,
                disable_job_creation=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        # W&B's own step counts positions, so that a score can follow its step. Charts use ours.
        self._run.define_metric("*", step_metric="step")
        # Offline there is no server to ask, and `wandb sync` appends each attempt to the last.
        self._first_unsent = (run.read(_PROGRESS) or 0) if self._run.offline else self._run.step
        url = self._run.url
        if url and url.startswith("https://"):
            run.write("links.json", {"wandb": url})
            say(f"W&B: {url}")

    def send(self, point: Point) -> None:
        if point.position >= self._first_unsent:
            self._run.log({"step": point.step, **point.values}, step=point.position, commit=True)
            self._first_unsent = point.position + 1

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
        teardown()
        if not self._run.disabled:
            self._folder.write(_PROGRESS, self._first_unsent)
