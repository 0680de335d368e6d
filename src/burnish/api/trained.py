"""What a RUN stands for, and how it is loaded. Importing this loads no torch."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from burnish.client.login import holding
from burnish.config.schema import ComputeConfig, Config, TrainConfig
from burnish.config.stored import stored_config
from burnish.errors import InputError, shorten
from burnish.invocation import command
from burnish.launch.tracking import catch_up
from burnish.runs.folder import Record, RunFolder
from burnish.runs.reference import UnknownRun, find_adapter
from burnish.templates.choosing import TEMPLATE_FILE, read_template

if TYPE_CHECKING:
    from burnish.model.backend import Backend
    from burnish.model.blueprint import Blueprint
    from burnish.model.lora import Adapter
    from burnish.model.memory import Compute
    from burnish.model.source import ModelSource
    from burnish.templates.chat import ChatTemplate
    from burnish.training.rollouts import Player


@dataclass(frozen=True)
class Base:
    """A model in memory, which any number of adapters can share."""

    blueprint: "Blueprint"
    compute: "Compute"
    model: "Backend"

    @classmethod
    def load(cls, blueprint: "Blueprint", wanted: ComputeConfig, longest: int) -> "Base":
        """Plans its memory for sequences of `longest` tokens."""
        from burnish.model.memory import plan_compute

        compute = plan_compute(blueprint, wanted, min(longest, blueprint.shape.max_context), None)
        return cls(blueprint, compute, blueprint.load(compute.placement))


@dataclass(frozen=True)
class Trained:
    """An adapter, with what its run says about using it. A bare adapter has the defaults."""

    folder: Path
    model: str
    revision: str | None
    run: RunFolder | None
    config: Config
    written: str | None  # the chat template that takes the place of the model's own
    system: str | None

    @classmethod
    def find(cls, reference: str | os.PathLike[str]) -> "Trained":
        """From a run's name, `NAME/step-N`, or a run or adapter folder."""
        catch_up(os.fspath(reference))
        try:
            found = find_adapter(os.fspath(reference))
        except UnknownRun as error:
            if holding(reference):
                fetch = command("export", reference, "--to", "DIR")
                error.mend = f"This command runs here. For a run on the server, `{fetch}` first."
            raise
        manifest = found.run.manifest() if found.run else {}
        if manifest:
            config, written = stored_config(manifest["config"]), manifest.get("chat_template")
        else:  # nothing in a bare adapter's folder can change a default, such as trust_remote_code
            config = Config.model_construct()
            has_template = (found.folder / TEMPLATE_FILE).exists()
            written = read_template(TEMPLATE_FILE if has_template else None, found.folder)
        system = manifest.get("system")
        return cls(found.folder, found.model, found.revision, found.run, config, written, system)

    @property
    def wanted(self) -> ComputeConfig:
        """The device and the number format suit this machine, which may not be the run's."""
        compute = self.config.compute
        return ComputeConfig(backend=compute.backend, quantization=compute.quantization)

    def manifest(self) -> Record:
        return self.run.manifest() if self.run else {}

    def longest_reply(self, asked: int | None) -> int:
        """By default the usual limit, or the run's if that is higher."""
        if asked is not None and asked < 1:
            raise InputError(f"The longest reply cannot be {asked} tokens.", mend="Use 1 or more.")
        usual = TrainConfig().max_completion_tokens
        return asked or max(self.config.train.max_completion_tokens, usual)

    def source(self) -> "ModelSource":
        from burnish.model.source import ModelSource

        return ModelSource.find(self.model, self.revision, trusted=self.config.trust_remote_code)

    def unchanged_source(self) -> "ModelSource":
        """A commit vouches for a model on the Hub. One in a folder is compared with its digest."""
        source, manifest = self.source(), self.manifest()
        if (
            manifest
            and source.stamp() != manifest["model"]["stamp"]
            and source.digest() != manifest["digests"]["model"]
        ):
            cause = "The model's files have changed since the run was created."
            raise InputError(cause, where=source.id, mend="Put the earlier ones back.")
        return source

    def template(self, source: "ModelSource", now: datetime | None = None) -> "ChatTemplate":
        """Needs no weights. `now` is the date for templates that write one."""
        from burnish.templates.chat import ChatTemplate

        choices = (self.config.thinking, self.written, source.trusted, self.config.image_processor)
        template = ChatTemplate.load(source.folder, source.stop_ids(), now, *choices)
        if self.run and not self.manifest().get("spaces_replies"):
            template.ignore_spacing()  # as it was trained
        return template

    def adapter(self, base: Base) -> "Adapter":
        """Checked against the base's layers."""
        from burnish.model.lora import Adapter

        return Adapter.load(self.folder, base.blueprint.adapted(None), base.model.device)

    def player(
        self,
        temperature: float,
        max_tokens: int,
        wanted: ComputeConfig,
        now: datetime | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> "Player":
        """The adapter on a base and a sampler of its own, drawing as the run's evaluation did."""
        from burnish.model.blueprint import Blueprint
        from burnish.sampler.engine import LocalSampler
        from burnish.training.rollouts import Player
        from burnish.training.sampling import for_evaluation

        blueprint = Blueprint.read(self.source(), wanted)
        template = self.template(blueprint.source, now)
        if not (self.written or template.tokenizer.chat_template):
            raise InputError(
                "The adapter's model has no chat template, so it cannot hold a conversation.",
                where=str(self.folder),
                mend="To have it continue text, load the adapter with PEFT and call generate().",
            )
        sampling = for_evaluation(self.config, template)
        sampling = replace(sampling, temperature=temperature, max_tokens=max_tokens)
        base = Base.load(blueprint, wanted, max_tokens)
        say(f"Computing in {base.compute.placement.dtype}, on {base.compute.placement.device}.")
        sampler = LocalSampler(base.model, base.compute, tokenizer=template.tokenizer)
        return Player(sampler, template, blueprint.shape.max_context, sampling, self.adapter(base))


def checked_compute(settings: Mapping[str, Any]) -> ComputeConfig:
    """From `[compute]` keys, of which some came from `--set`."""
    try:
        return ComputeConfig(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"compute.{problem['loc'][0]} cannot be {shorten(repr(problem['input']))}."
        raise InputError(cause, where="--set", mend=f"{problem['msg']}.") from None


def check_temperature(temperature: float) -> None:
    if not (math.isfinite(temperature) and temperature >= 0):
        raise InputError(f"The temperature cannot be {temperature}.", mend="Use 0 or more.")
