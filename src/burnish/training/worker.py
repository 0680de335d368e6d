"""Wires a plan into a run: the model, the loop, both evaluations and the verdict."""

import asyncio
import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import torch
from safetensors import SafetensorError

from burnish.algorithms.grpo import Grpo
from burnish.algorithms.protocol import Algorithm
from burnish.algorithms.sft import Sft
from burnish.errors import BurnishError, RunError, shorten
from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.runs.folder import Record, staged
from burnish.sampler.engine import LocalSampler
from burnish.training.checkpoints import restore, save_checkpoint
from burnish.training.evaluation import evaluate
from burnish.training.feeds import Feed, GoldFeed, PlayedFeed
from burnish.training.health import has_moved, mostly_unscored
from burnish.training.loop import METRICS_FILE, Loop
from burnish.training.plan import Plan
from burnish.training.progress import Logged, Progress
from burnish.training.rollouts import Player
from burnish.training.schedule import derive_seed
from burnish.training.verdict import VERDICT_FILE, Outcome, Verdict, judge, mean_of


async def work(plan: Plan, model: Backend, shown: Progress, opening: list[str]) -> Verdict:
    """Creates or resumes the run, and records how it ends. `opening` has been shown already."""
    run = plan.job.run
    if not plan.job.earlier:
        _create(plan, shown)
    with run.locked():
        run.log("\n".join(opening))
        run.set_state("running")
        try:
            verdict = await _Worker(plan, model, Logged(shown, run)).finish()
        except (asyncio.CancelledError, KeyboardInterrupt):
            run.set_state("cancelled")
            raise
        except Exception as error:
            failure = _explain(error, plan)
            with suppress(OSError):  # on a full disk, the first error is the one to report
                run.set_state("failed", error=str(failure))
                run.log(f"error: {failure}")
            raise failure from failure.__cause__
        run.set_state("done")
    return verdict


def _create(plan: Plan, progress: Progress) -> None:
    run = plan.job.run
    if run.ended_empty():
        with run.locked():
            moved = run.set_aside(run.path)
        progress.note(f"An earlier run of this name saved nothing. It was moved to {moved}.")
    libraries = {name: version(name) for name in ("burnish", "torch", "transformers")}
    manifest: Record = {
        "config": plan.config.model_dump(mode="json"),
        **plan.job.identity,
        "model": {"id": plan.source.id, "commit": plan.source.commit},
        "environment": {"commit": plan.job.spec.commit},
        "system": plan.system,
        "steps": plan.schedule.steps,
        "versions": libraries | {"python": platform.python_version()},
        "created": plan.job.created.isoformat(),
        "cache_tokens": plan.compute.cache_tokens,
        "threads": torch.get_num_threads(),
    }
    run.create(manifest)


def _explain(error: Exception, plan: Plan) -> Exception:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return RunError(
            "The machine ran out of memory.",
            mend=f"Set compute.token_budget below {plan.compute.token_budget}, or "
            "compute.activation_checkpointing = true.",
        )
    if isinstance(error, OSError | SafetensorError) and not isinstance(error, BrokenPipeError):
        error = RunError(
            f"Cannot write to the run's folder: {shorten(error, 160)}",
            mend="Free some disk space. The same command then resumes the run.",
        )
    if isinstance(error, BurnishError) and not (error.where or error.key):
        error.where = str(plan.job.run.path)
    return error


def _mostly_scored(outcomes: list[Outcome]) -> list[Outcome]:
    errors = [outcome.error for outcome in outcomes if outcome.score is None]
    if 2 * len(errors) > len(outcomes):
        raise mostly_unscored(len(errors), len(outcomes), errors[-1])
    return outcomes


class _Worker:
    def __init__(self, plan: Plan, model: Backend, progress: Progress) -> None:
        self._plan, self._run, self._progress = plan, plan.job.run, progress
        sampler = LocalSampler(model, plan.compute)
        self._player = Player(
            sampler,
            plan.template,
            plan.context,
            plan.train_sampling,
            max_turns=plan.config.train.max_turns,
            max_episode_tokens=plan.config.train.max_episode_tokens,
        )
        self._learner, done = restore(plan, model, progress)
        self._history = self._run.lines(METRICS_FILE)[:done]
        if len(self._history) < done:
            raise RunError(
                f"{METRICS_FILE} has lost lines.", mend="Restore it, or use a new --name."
            )
        self._run.write_lines(METRICS_FILE, self._history)
        if done:
            progress.note(f"Resuming after step {done}.")

    async def finish(self) -> Verdict:
        plan, run = self._plan, self._run
        stored = [Outcome.model_validate(record) for record in run.lines("eval/base.jsonl")]
        base = stored or _mostly_scored(await self._outcomes("base", None))
        await self._train()
        if not run.adapter.exists():
            with staged(run.adapter) as folder:
                self._learner.adapter.save(folder, plan.source)
        if stored and plan.job.environment.code_digest:  # what that code reads may have changed
            base = _mostly_scored(await self._outcomes("base", None))
        final = f"step-{plan.schedule.steps}"
        tuned = _mostly_scored(await self._outcomes(final, self._learner.adapter))
        verdict = judge(
            base,
            tuned,
            name=run.path.name,
            steps=plan.schedule.steps,
            adapter=run.adapter.absolute(),
            reward_is_a_default=plan.config.algorithm == "sft"
            and not plan.job.environment.reward_chosen,
            warnings=list(plan.warnings()),
        )
        run.write(VERDICT_FILE, verdict.model_dump(mode="json"))
        return verdict

    async def _train(self) -> None:
        plan = self._plan
        algorithm, feed = self._algorithm_and_feed()
        loop = Loop(
            algorithm,
            feed,
            self._learner,
            plan.schedule,
            self._run,
            self._progress,
            self._after_step,
            self._history,
        )
        try:
            await loop.train()
        except BaseException:
            with suppress(OSError, SafetensorError):  # the first error is the one to report
                self._save_what_was_learned()
            raise

    def _save_what_was_learned(self) -> None:
        learner, step = self._learner, len(self._history)
        if learner.consistent and learner.adapter.version <= step and has_moved(learner.adapter):
            save_checkpoint(self._plan, learner, step)
            self._progress.note(f"Saved step {step}.")

    def _algorithm_and_feed(self) -> tuple[Algorithm, Feed]:
        plan, train = self._plan, self._plan.config.train
        player = replace(self._player, per_turn=train.credit_assignment == "per_turn")
        common = (plan.train.problems, plan.schedule, player)
        if plan.config.algorithm == "sft":
            return Sft(), GoldFeed(*common)
        return Grpo(train.mask_truncated), PlayedFeed(*common, plan.job.host, train.group_size)

    async def _after_step(self, step: int) -> None:
        config, last = self._plan.config, step == self._plan.schedule.steps
        if self._learner.adapter.version and (last or step % config.train.save_every == 0):
            save_checkpoint(self._plan, self._learner, step)
        if config.eval.every and step % config.eval.every == 0 and not last:
            await self._outcomes(f"step-{step}", self._learner.adapter)

    async def _outcomes(self, name: str, adapter: Adapter | None) -> list[Outcome]:
        """Evaluates and stores."""
        plan, file = self._plan, f"eval/{name}.jsonl"
        if not plan.dev.problems:
            return []
        label = "the base model" if adapter is None else name.replace("-", " ")
        self._progress.note(f"Scoring {label} on {len(plan.dev.problems):,} held-out task(s)…")
        outcomes = await evaluate(
            plan.job.host,
            plan.dev.problems,
            replace(self._player, sampling=plan.eval_sampling, adapter=adapter),
            self._learner,
            derive_seed(plan.config.seed, "eval"),
        )
        self._run.write_lines(file, (outcome.model_dump(mode="json") for outcome in outcomes))
        means = {"score": mean_of(outcomes, "score"), "loss": mean_of(outcomes, "loss")}
        figures = [f"{measure} {mean:.3f}" for measure, mean in means.items() if mean is not None]
        self._progress.note(f"Held-out, {label}: {', '.join(figures) or 'nothing was scored'}")
        if unscored := [outcome for outcome in outcomes if outcome.error]:
            count = f"{len(unscored)} held-out episode(s) were not scored"
            self._progress.note(f"warning: {count}. Task {unscored[0].task}:\n{unscored[0].error}")
        return outcomes
