"""Checks prompts and gold answers against a config's token limits. Needs only the tokenizer."""

import heapq
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from burnish.checker.choosing import distinct, spread
from burnish.checker.findings import Finding, not_judged
from burnish.checker.loading import finding_for
from burnish.config.schema import Config
from burnish.envs.host import Host
from burnish.errors import InputError
from burnish.images.files import BadImage
from burnish.types import Task, as_text

_MEASURED = 200  # from across the file, and as many of the longest


async def find_too_long(
    host: Host, tasks: Sequence[Task], config: Config, root: Path
) -> AsyncIterator[Finding]:
    from burnish.model.blueprint import Blueprint
    from burnish.model.source import ModelSource
    from burnish.templates.chat import ChatTemplate
    from burnish.templates.choosing import read_template
    from burnish.training.problems import Preparer

    try:
        source = ModelSource.find(config.model, config.revision, root, config.trust_remote_code)
        model_limit = Blueprint.read(source, config.compute).shape.max_context
        written = read_template(config.chat_template, root)
        choices = (config.thinking, written, source.trusted, config.image_processor)
        template = ChatTemplate.load(source.folder, source.stop_ids(), None, *choices)
    except InputError as error:
        if error.key.startswith("image_processor"):
            yield finding_for(error).model_copy(update={"check": "bad-data"})
            return
        yield not_judged(f"Token limits were not checked. {error.cause}", error.mend)
        return
    train, sft = config.train, config.algorithm == "sft"
    context = min(train.max_context_tokens or model_limit, model_limit)
    longest = heapq.nlargest(_MEASURED, tasks, key=lambda t: len(as_text([t.input, t.output])))
    measured = distinct([*spread(tasks, _MEASURED), *longest])
    preparer = Preparer(host, template, context, train.max_turns)
    try:
        split = await preparer.prepare(measured, with_gold=True, gold_must_fit=sft)
    except InputError as error:
        if error.key or isinstance(error, BadImage):  # the episodes have reported the rest
            is_rejected = bool(error.where) and type(error) is InputError
            check = "role-order" if is_rejected else "bad-data"
            yield finding_for(error).model_copy(update={"check": check})
        return
    if split.too_long:
        task, needed = split.too_long[0]
        yield Finding(
            check="token-limit",
            severity="warn" if split.problems else "fail",
            message=f"{len(split.too_long)} of {len(measured)} tasks measured would be dropped. "
            f"This one needs {needed:,} tokens, and the context holds {context:,}.",
            mend="Shorten them, or raise train.max_context_tokens as far as the model allows.",
            task=task.where,
        )
    limit = train.max_completion_tokens
    needs = [(p, max(len(t.sample.tokens) for t in p.answers)) for p in split.problems if p.answers]
    if cut := [(problem, tokens) for problem, tokens in needs if tokens > limit]:
        # A reply is whole without its end token, and need not show the working of a long gold.
        too_long = (n > limit + 1 and "\n" not in (problem.answer or "") for problem, n in needs)
        hopeless = not sft and all(too_long)
        yield Finding(
            check="token-limit",
            severity="fail" if hopeless else "warn",
            message=f"{len(cut)} of {len(needs)} gold answers measured do not fit "
            f"max_completion_tokens = {limit}. This one needs {cut[0][1]:,}.",
            mend=f"Raise train.max_completion_tokens to {max(n for _, n in cut):,} or more.",
            task=cut[0][0].task.where,
            text=cut[0][0].answer,
        )
