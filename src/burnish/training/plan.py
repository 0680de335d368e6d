"""Everything that can be decided and checked before a weight is loaded."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

from burnish.algorithms.protocol import Algorithm
from burnish.config.schema import Config
from burnish.envs.data.dataset import choose, input_hash
from burnish.envs.data.raw_text import is_raw
from burnish.errors import InputError, shorten
from burnish.forest import Forest
from burnish.model.blueprint import Blueprint
from burnish.model.memory import Compute, plan_compute
from burnish.model.source import ModelSource
from burnish.templates.chat import ChatTemplate
from burnish.templates.choosing import read_template
from burnish.training.amending import SAMPLER_LIMITS, check_pinned_steps
from burnish.training.borrowing import Borrowed
from burnish.training.job import Job
from burnish.training.objective import make_algorithm
from burnish.training.problems import Preparer, Problem, Split, unplayable
from burnish.training.sampling import for_evaluation, for_training
from burnish.training.schedule import Pool, Position, Schedule, default_learning_rate
from burnish.training.teacher import Teacher
from burnish.training.warm_start import WarmStart
from burnish.types import Sampling, Task, as_text

DROPPED_FILE = "tasks/dropped.json"
FEW_STEPS, FEW_HELD_OUT = 20, 30
_TOKENS_BETWEEN_TURNS = 64  # a guess at what an environment says, for planning memory


@dataclass(frozen=True)
class Plan:
    job: Job
    config: Config  # with what was "auto" or left out filled in
    model: Blueprint
    template: ChatTemplate
    context: int
    train: Split
    dev: Split
    schedule: Schedule
    compute: Compute
    turns: int  # that an episode is expected to take
    own_template: str | None  # in place of the model's
    algorithm: Algorithm
    warm_start: WarmStart | None
    teacher: Teacher | None
    borrowed: Borrowed
    cautions: list[str]

    @property
    def models(self) -> list[Blueprint]:
        """Those whose weights are loaded."""
        return [self.model, *filter(None, [self.teacher.own_weights] if self.teacher else [])]

    @property
    def adapter_numbers(self) -> int:
        return _adapter_numbers(self.config, self.model, self.warm_start)

    @property
    def train_sampling(self) -> Sampling:
        return for_training(self.config, self.template)

    @property
    def eval_sampling(self) -> Sampling:
        return for_evaluation(self.config, self.template)

    @property
    def system(self) -> str | None:
        """The system message of all training prompts, or else the part that they share."""
        openings = (problem.opening.messages[0] for problem in self.train.problems)
        firsts = {(first["role"], first["content"]) for first in openings}
        role, content = firsts.pop()
        return str(content) if role == "system" and not firsts else self.job.environment.system

    def check_weights(self, download: bool) -> None:
        for model in self.models:
            if download or model.source.commit is None:
                model.check_weights()

    def summary(self) -> list[str]:
        config, train, compute = self.config, self.config.train, self.config.compute
        commit = f" at {config.revision[:8]}" if config.revision else ""
        if config.algorithm == "sft":
            batch = f"{train.batch_size} rows"
        else:
            batch = f"{train.prompts_per_step} prompts x {train.group_size} replies"
        checkpointing = ", activation checkpointing" if compute.activation_checkpointing else ""
        bits = f" over {compute.quantization} weights" if compute.quantization else ""
        millions = self.model.shape.parameters / 1e6
        return [
            f"model    {config.model}{commit}, {millions:,.0f}M parameters",
            f"compute  {self.model.backend} backend ({self.model.reason}), {compute.device}, "
            f"{compute.dtype}{bits}, {compute.kernel} kernel{checkpointing}, "
            f"about {self.compute.estimated_bytes / 1e9:.1f} GB",
            f"data     {self.job.environment.description}: "
            f"{len(self.train.problems):,} to train on, {len(self.dev.problems):,} held out",
            f"train    {config.algorithm}, {self.schedule.steps:,} step(s) of {batch}, "
            f"rank {train.lora_rank}, learning rate {train.learning_rate:g}",
            *([f"start    {train.init_from_adapter}"] if self.warm_start else []),
            *([self.teacher.summary()] if self.teacher else []),
        ]

    def warnings(self) -> Iterator[str]:
        train, dev = self.train.problems, self.dev.problems
        limit = self.config.train.max_completion_tokens
        yield from self.job.notes + self.job.environment.warnings + self.cautions
        if (self.job.requested.train.max_context_tokens or 0) > self.context:
            yield f"max_context_tokens was lowered to the model's limit, {self.context:,}."
        for name, split in (("training", self.train), ("held-out", self.dev)):
            if split.too_long:
                first = split.too_long[0][0].where
                yield (
                    f"Dropped {len(split.too_long):,} {name} row(s) too long for the context of "
                    f"{self.context:,} tokens. The first is {first}."
                )
            if split.faults:
                task, fault = split.faults[0]
                yield (
                    f"{len(split.faults):,} {name} task(s) failed when tried. The first is "
                    f"{task.where}: {shorten(fault.text.splitlines()[-1], 160)}"
                )
        if unseen := self.train.unseen_images:
            yield f"The model reads only text, so it does not see the images of {unseen:,} row(s)."
        sampled = dev if self.config.algorithm == "sft" else train + dev
        sampled = [problem for problem in sampled if not is_raw(problem.task)]
        if cramped := sum(p.prompt_tokens + limit > self.context for p in sampled):
            yield f"{cramped:,} prompt(s) leave less room than max_completion_tokens = {limit}."
        if cut := sum(any(len(turn.sample.tokens) > limit for turn in p.answers) for p in dev):
            yield f"{cut:,} held-out answer(s) are longer than max_completion_tokens = {limit}."
        trained = set(map(_likeness, train))
        if seen := sum(_likeness(problem) in trained for problem in dev):
            yield f"{seen:,} held-out input(s) are also trained on, which flatters the result."
        if self.config.eval.max_examples and not dev:
            yield "There are no held-out tasks, so the result cannot be judged. Add a dev split."
        elif 0 < len(dev) < FEW_HELD_OUT:
            yield f"With {len(dev)} held-out task(s), only a large change can be told from chance."
        if (self.config.eval.every or 0) >= self.schedule.steps:
            yield f"eval.every adds nothing to a run of {self.schedule.steps:,} step(s)."
        if self.config.eval.every and not dev:
            yield "eval.every and eval.patience do nothing without held-out tasks."
        if self.schedule.steps < FEW_STEPS and not self.config.train.max_steps:
            yield f"{self.schedule.steps} step(s) may be too few to learn from. Raise train.epochs."


async def make_plan(
    job: Job, turns: int, start: Position, on_progress: Callable[[], None] = lambda: None
) -> Plan:
    """`turns` is how many an episode is known to take."""
    config, loaded = job.config, job.environment
    source = ModelSource.find(config.model, config.revision, job.root, config.trust_remote_code)
    model = Blueprint.read(source, config.compute)
    shape = model.shape
    if job.manifest:
        written = job.manifest.get("chat_template")
    else:
        written = read_template(config.chat_template, job.root)
    choices = (config.thinking, written, source.trusted, config.image_processor)
    template = ChatTemplate.load(source.folder, source.stop_ids(), job.created, *choices)
    for_training(config, template)  # refuses what it cannot honour
    if template.largest_id() >= shape.vocabulary:
        raise InputError(
            f"The tokenizer or the end tokens use ids beyond the model's {shape.vocabulary:,}.",
            key="model",
            mend="Use the tokenizer and generation_config.json that belong to the model.",
        )
    borrowed = Borrowed()
    warm_start = WarmStart.find(job, model, borrowed)
    teacher = Teacher.find(job, model, template, written, borrowed)
    algorithm = make_algorithm(job, borrowed, bool(teacher and teacher.is_whole))
    context = min(config.train.max_context_tokens or shape.max_context, shape.max_context)
    sft = config.algorithm == "sft"
    tasks = _choose(loaded.train, config.train.max_examples)
    preparer = Preparer(job.host, template, context, config.train.max_turns, on_progress)
    listed = job.manifest and job.run.read(DROPPED_FILE)
    dropped = {split: set(places) for split, places in (listed or {}).items()}
    train = await preparer.prepare(
        tasks, with_gold=sft, gold_must_fit=sft, dropped=dropped.get("train")
    )
    _check_trainable(job, train, context, shape.max_context)
    tasks = _choose(loaded.dev, config.eval.max_examples)
    dev = await preparer.prepare(
        tasks, with_gold=True, gold_must_fit=sft, dropped=dropped.get("dev")
    )

    problems = train.problems + dev.problems
    turns = min(max(turns, *(len(p.answers) for p in problems)), config.train.max_turns)
    longest = _longest(config, train, dev, context, turns)
    trained = _adapter_numbers(config, model, warm_start)
    beside = teacher.own_weights if teacher else None
    compute = plan_compute(model, config.compute, longest, trained, beside)
    if job.manifest:  # they shape the batches, and so their rounding
        stored = {key: job.manifest[key] for key in SAMPLER_LIMITS if key in job.manifest}
        compute = replace(compute, **stored)
    if source.commit is None:
        source.weight_files()  # in a folder, finding them costs nothing
    rate = config.train.learning_rate or default_learning_rate(config.algorithm, shape.width)
    schedule = Schedule.of(config, len(train.problems), rate, start, _pools(job, train))
    check_pinned_steps(config, schedule.steps)
    if (config.train.warmup_steps or 0) > schedule.steps:
        cause = f"The warm-up is longer than the run, of {schedule.steps:,} step(s)."
        raise InputError(cause, key="train.warmup_steps", mend="Shorten it, or train for longer.")
    cautions = [*warm_start.warnings] if warm_start else []
    cautions += await teacher.check(train.problems) if teacher else []
    cautions = job.manifest.get("cautions", []) if job.manifest else cautions  # of the originals
    rank, alpha = config.train.lora_rank, config.train.alpha
    rank, alpha = (warm_start.rank, warm_start.alpha) if warm_start else (rank, alpha)
    resolved = config.updated(
        model=source.id,
        revision=source.commit,
        train=config.train.updated(
            learning_rate=rate, lora_rank=rank, lora_alpha=alpha, max_context_tokens=context
        ),
        compute=config.compute.updated(
            **vars(compute.placement),
            backend=model.backend,
            token_budget=compute.token_budget,
            activation_checkpointing=compute.activation_checkpointing,
        ),
    )
    parts = (model, template, context, train, dev, schedule, compute, turns, written)
    return Plan(job, resolved, *parts, algorithm, warm_start, teacher, borrowed, cautions)


def _adapter_numbers(config: Config, model: Blueprint, start: WarmStart | None) -> int:
    shapes = model.adapted(config.train.lora_targets)
    return start.numbers if start else config.train.lora_rank * sum(map(sum, shapes.values()))


def _choose(tasks: list[Task], limit: int | None) -> list[Task]:
    """The limit is each environment's."""
    by_environment = groupby(tasks, lambda task: task._environment)
    return [task for _, own in by_environment for task in choose(list(own), limit)]


def _pools(job: Job, train: Split) -> list[Pool]:
    counts = Counter(problem.task._environment for problem in train.problems)
    for name in job.weights.keys() - counts.keys():
        raise InputError(
            f"No training row of the environment {name!r} fits the context.",
            key=f"environments.{name}",
            mend="Raise train.max_context_tokens, shorten its rows, or remove it.",
        )
    bounds = pairwise([0, *accumulate(counts.values())])
    return [
        Pool(range(*pair), job.weights[name]) for name, pair in zip(counts, bounds, strict=True)
    ]


def _check_trainable(job: Job, train: Split, context: int, model_limit: int) -> None:
    if not train.problems:
        task, needed = min(train.too_long, key=lambda entry: entry[1])
        raisable = needed <= model_limit
        raise InputError(
            f"No training row fits the context of {context:,} tokens: all {len(train.too_long):,} "
            f"were dropped, and the shortest needs {needed:,}.",
            where=task.where,
            mend=f"Raise train.max_context_tokens; the model allows {model_limit:,}."
            if raisable
            else "Shorten the rows, or choose a model with a longer context.",
        )
    if job.config.algorithm == "sft" and train.faults:
        raise unplayable(*train.faults[0])
    for problem in train.problems if job.config.algorithm == "sft" else ():
        if problem.gold is None:
            raise InputError(
                "sft learns from gold answers, and this task has none.",
                where=problem.task.where,
                mend='Give it an output, or use algorithm = "grpo" to learn from the reward.',
            )


def _likeness(problem: Problem) -> float:
    """Tasks that open alike are different games if they hide different things."""
    task, asked = problem.task, [message["content"] for message in problem.opening.messages]
    hidden = task.metadata if task.output is None else task.output
    return input_hash(Task("", " ".join([*asked, as_text(hidden)])), "overlap")


def _longest(config: Config, train: Split, dev: Split, context: int, turns: int) -> int:
    """The most tokens that one episode is expected to need. Rewritten turns add to its count."""
    problems = train.problems + dev.problems
    sampled = dev.problems if config.algorithm == "sft" else problems
    golds = [len(Forest.of([turn.ids for turn in p.gold.turns])) for p in problems if p.gold]
    written = turns * config.train.max_completion_tokens
    written = min(written, config.train.max_episode_tokens or written)
    added = written + (turns - 1) * _TOKENS_BETWEEN_TURNS
    return max(golds + [min(p.prompt_tokens + added, context) for p in sampled])
