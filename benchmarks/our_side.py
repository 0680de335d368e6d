"""Burnish's side of a speed benchmark: `burnish.train` with default settings, or its sampler."""

import asyncio
import io
import json
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

from turns import Clock
from workloads import GROUP, LEARNING_RATE, RANK, Chat, Workload

import burnish
from burnish.config.schema import ComputeConfig
from burnish.forest import Forest
from burnish.learner.learner import Learner
from burnish.learner.packing import inputs
from burnish.model.blueprint import Blueprint
from burnish.model.lora import Adapter
from burnish.model.memory import plan_compute
from burnish.model.source import ModelSource
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.templates.chat import ChatTemplate
from burnish.training.schedule import Position, Schedule
from burnish.types import Sampling

SEED = 42
EPISODES = """
from pathlib import Path
from burnish import read_tasks
from workloads import reward

class Episodes:
    def tasks(self, split):
        return read_tasks(Path(__file__).parent, split)

    async def run(self, task, policy):
        messages = list(task.input)
        for _ in range({}):
            reply = await policy(messages)
            messages += [reply.message, dict(role="user", content="Go on.")]
        return reward(task, reply.text)

def load_environment():
    return Episodes()
"""


def train(
    model: str,
    compute: dict[str, str],
    work: Workload,
    rows: list[tuple[Chat, str | None]],
    folder: Path,
    clock: Clock,
) -> None:
    steps = len(rows) // work.per_step
    schedule = Schedule(len(rows), work.per_step, len(rows), 0, SEED, Position())
    drawn = [index for step in range(1, steps + 1) for index in schedule.indices(step)]
    placed = [rows[drawn.index(index)] for index in range(len(rows))]  # undoes the run's shuffle
    lines = [
        json.dumps({"input": chat} | ({"output": gold} if gold else {})) for chat, gold in placed
    ]
    (folder / "train.jsonl").write_text("\n".join(lines))
    (folder / "dev.jsonl").write_text(lines[0])  # or some training rows would be held out
    settings = {"batch_size": work.per_step}
    if work.kind == "grpo":
        code = EPISODES.format(work.turns) if work.turns > 1 else "from workloads import reward\n"
        (folder / "environment.py").write_text(code)
        settings = {
            "prompts_per_step": work.per_step,
            "group_size": GROUP,
            "min_completion_tokens": 0 if work.data else work.reply,
            "max_completion_tokens": work.reply,
            "mask_truncated": False,
        }
    settings |= {"max_steps": steps, "learning_rate": LEARNING_RATE, "lora_rank": RANK}
    config = {"model": model, "algorithm": work.kind, "environment": {"id": str(folder)}}
    run(config | {"train": settings, "compute": compute}, folder, clock)


def run(config: dict, folder: Path, clock: Clock) -> None:
    """A step lasts from one progress line to the next."""
    update = clock.timing("update", Learner.update)

    def counted_update(learner: Learner, examples: list, *rest: object) -> object:
        clock.counts["targets"] = sum(one.rollout.reply_tokens for one in examples)
        forest = Forest.of([ids for one in examples for ids in inputs(one)])
        clock.counts["distinct"], clock.counts["pairs"] = len(forest), sum(forest.positions)
        clock.counts["unshared"] = sum(len(t.ids) for one in examples for t in one.rollout.turns)
        return update(learner, examples, *rest)

    class Progress(io.StringIO):
        def write(self, text: str) -> int:
            if planned := re.search(r"about ([\d.]+) GB", text):
                self.planned = float(planned[1])
            if text.startswith("step "):
                clock.counts["planned"] = self.planned
                metrics = (folder / "runs/step/metrics.jsonl").read_text().splitlines()[-1]
                clock.counts["sampling"] = json.loads(metrics).get("sample_seconds", 0)
                clock.counts["mismatch"] = json.loads(metrics).get("logprob_mismatch") or 0
                clock.end_step()
            return len(text)

    Learner.update = counted_update
    os.environ["BURNISH_RUNS"] = str(folder / "runs")
    inline = {"kind": "inline"}  # so that the clock can hold it, and see its memory
    config = config | {"seed": SEED, "eval": {"max_examples": 0}, "launcher": inline}
    with redirect_stdout(Progress()):
        burnish.train(config, name="step", skip_check=True)


def sample(
    model: str, compute: dict[str, str], work: Workload, chats: list[Chat], clock: Clock
) -> None:
    source, wanted = ModelSource.find(model), ComputeConfig(**compute)
    blueprint, template = (
        Blueprint.read(source, wanted),
        ChatTemplate.load(source.folder, source.stop_ids()),
    )
    planned = plan_compute(blueprint, wanted, work.prompt + work.reply, None)
    loaded = blueprint.load(planned.placement)
    sampler = LocalSampler(loaded, planned)
    adapter = Adapter.create(blueprint.shape.linear_shapes, RANK, 2 * RANK, SEED, loaded.device)
    sampling = Sampling(1.0, work.reply, work.reply, template.stop_ids)

    async def step(prompts: list[tuple[int, ...]]) -> None:
        requests = [Request(p, sampling, seed, adapter) for p in prompts for seed in range(GROUP)]
        samples = await asyncio.gather(*map(sampler.sample, requests))
        clock.counts["targets"] = sum(len(one.tokens) for one in samples)
        clock.counts["distinct"] = sum(map(len, prompts)) + clock.counts["targets"]
        sampler.reset()

    for first in range(0, len(chats), work.per_step):
        prompts = [template.prompt(chat, None).ids for chat in chats[first : first + work.per_step]]
        clock.timing("sampling", asyncio.run)(step(prompts))
        clock.end_step()
