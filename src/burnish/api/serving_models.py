"""Loads a server's base model, and the adapters and chat templates that go with it."""

import json
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from burnish.api.serving_plan import Lineup, check_belongs
from burnish.api.trained import Base, Trained
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.blueprint import Blueprint
from burnish.model.source import ModelSource
from burnish.serving.drawing import Limits
from burnish.serving.served import Served
from burnish.serving.spelling import Speller
from burnish.templates.chat import ChatTemplate
from burnish.templates.vision import Vision


class Models:
    def __init__(self, lineup: Lineup, context: int | None) -> None:
        self._lineup = lineup
        source = self._source = ModelSource.find(
            lineup.model, lineup.revision, trusted=lineup.trusted
        )
        blueprint = Blueprint.read(source, lineup.wanted)
        if context and context > (most := blueprint.shape.max_context):
            cause = f"The model's context is {most:,} tokens, not {context:,}."
            raise InputError(cause, where="--max-context-tokens", mend="Lower it, or leave it out.")
        context = context or blueprint.shape.max_context
        # A run may have replaced the model's template because that one cannot be used.
        written = next((one.written for one in lineup.runs.values() if one.written), None)
        tokenizer = ChatTemplate.load(
            source.folder, (), None, None, written, source.trusted
        ).tokenizer
        end_ids = tuple(sorted({*source.stop_ids(), tokenizer.eos_token_id} - {None}))
        self.base = Base.load(blueprint, lineup.wanted, context)
        speller = Speller(tokenizer, end_ids)
        self.limits = Limits(tokenizer, speller, end_ids, self.base.model.vocabulary, context)
        self._template = lru_cache(maxsize=32)(self._make_template)

    def untrained(self) -> Served:
        template = partial(self._template, None, None, "{}", True)
        name, defaults = self._lineup.model, Config.model_construct()
        return Served(name, self._source.id, None, defaults, None, template)

    def trained(self, name: str, trained: Trained) -> Served:
        config, root = trained.config, str(trained.folder.absolute())
        choices = (config.thinking, trained.written, json.dumps(config.image_processor))
        spaces_replies = not trained.run or bool(trained.manifest().get("spaces_replies"))
        template = partial(self._template, *choices, spaces_replies)
        return Served(name, root, trained.adapter(self.base), config, trained.system, template)

    def read(self, name: str, folder: Path) -> Served:
        trained = replace(Trained.find(folder), folder=folder)  # no other has been permitted
        check_belongs(trained, self._lineup.model)
        return self.trained(name, trained)

    def _make_template(
        self, thinking: bool | None, written: str | None, options: str, spaces_replies: bool
    ) -> ChatTemplate:
        """All share one tokenizer, since its vocabulary for grammars is slow to build."""
        source = self._source
        vision = Vision.of(source.folder, source.trusted, json.loads(options))
        template = ChatTemplate(
            self.limits.tokenizer, source.stop_ids(), None, thinking, written, vision
        )
        if not spaces_replies:
            template.ignore_spacing()  # as the run was trained
        return template
