"""The policy that a job's first step would sample from, loaded without anything to train it."""

from burnish.model.blueprint import Blueprint
from burnish.model.lora import Adapter
from burnish.model.memory import plan_compute
from burnish.model.source import ModelSource
from burnish.sampler.engine import LocalSampler
from burnish.training.borrowing import Borrowed
from burnish.training.job import Job
from burnish.training.planning import context_of, load_template
from burnish.training.progress import Say
from burnish.training.rollouts import Player
from burnish.training.sampling import for_training
from burnish.training.warm_start import WarmStart

_USUAL_PROMPT_TOKENS = 2048  # for planning memory: a later turn's prompt cannot be known


def starting_player(job: Job, source: ModelSource, say: Say) -> Player:
    config, train = job.config, job.config.train
    blueprint = Blueprint.read(source, config.compute)
    start = WarmStart.find(job, blueprint, Borrowed())
    template, _ = load_template(job, blueprint, start.template if start else None)
    template.require_chat()
    for caution in start.cautions if start else ():
        say(f"warning: {caution}")
    context = context_of(train, blueprint)
    longest = train.max_context_tokens or _USUAL_PROMPT_TOKENS + train.max_completion_tokens
    compute = plan_compute(blueprint, config.compute, min(longest, context), None)
    model = blueprint.load(compute.placement)
    say(f"Computing in {compute.placement.dtype}, on {compute.placement.device}.")
    return Player(
        LocalSampler(model, compute, tokenizer=template.tokenizer),
        template,
        context,
        for_training(config, template),
        Adapter.load(start.folder, blueprint.adapted(None), model.device) if start else None,
        train.max_turns,
        train.max_episode_tokens,
    )
