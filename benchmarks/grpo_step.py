"""One whole GRPO step in Burnish and in TRL: the same model, LoRA, prompts and reply lengths.

    python benchmarks/grpo_step.py

Each side has a process to itself, so that its peak memory is its own. They take their steps in
turn, one at a time, so that a machine whose speed drifts treats them alike.
"""

import argparse
import io
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import zlib
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, RANK, LEARNING_RATE = 4, 8, 16, 1e-5
WORKLOADS = {"256/32": (256, 32), "64/128": (64, 128)}
REPORT = "step-took"
OUT_OF_THE_RACE = 1.5  # TRL skips a dtype or a setting that proves this much slower than another
MATRIX_PARAMETERS, BLOCK_PARAMETERS = 134_479_872, 106_168_320  # with and without the head
NOUNS = ["river", "garden", "letter", "winter", "market", "engine", "island", "doctor", "bridge"]
# Without these, glibc returns freed tensors to the system and TRL spends half its step on faults.
RAISED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**31 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
# Weights, and whether autocast is on. The fastest on this machine is the baseline.
TRL_SETTINGS = {
    "bfloat16": ("bfloat16", False),
    "bfloat16+autocast": ("bfloat16", True),
    "float32": ("float32", False),
}


def make_prompts(count: int, length: int) -> list[list[dict[str, str]]]:
    """Chats of exactly `length` tokens. Each has its own system text, so they share no prefix."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rng = random.Random(0)

    def chat(words: int) -> list[dict[str, str]]:
        return [
            {"role": "system", "content": "Topics: " + " ".join(rng.choices(NOUNS, k=words))},
            {"role": "user", "content": "Tell a long story."},
        ]

    def tokens(messages: list[dict[str, str]]) -> int:
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return len(encoded["input_ids"])

    chats = [chat(length - tokens(chat(1)) + 1) for _ in range(count)]
    assert all(tokens(messages) == length for messages in chats)
    return chats


def reward(task: object, reply: str) -> float:
    """Varies in every group, so that neither side can skip any."""
    return zlib.crc32(reply.encode()) / 2**32


def matmul_speeds(*kernels: str) -> dict[str, float]:
    """The best FLOP/s seen in each dtype, on the model's largest block matrix."""
    import torch

    from burnish.model.kernels import KERNELS

    speeds = {}
    for name in ("float32", "bfloat16"):
        dtype, times = getattr(torch, name), []
        x, weight = torch.ones(256, 576, dtype=dtype), torch.ones(3072, 576, dtype=dtype)
        for kernel in map(KERNELS.get, kernels):
            if kernel.runs_on(x.device, dtype):
                times += timeit.repeat(partial(kernel(weight).forward, x), number=1, repeat=30)
        speeds[name] = 2 * len(x) * weight.numel() / min(times)
    return speeds


def floor_seconds(prompt: int, reply: int, speed: float) -> float:
    """Three passes (sample, forward, backward) over the distinct tokens, and nothing else."""
    weights_used = PROMPTS * (prompt * BLOCK_PARAMETERS + GROUP * reply * MATRIX_PARAMETERS)
    return 3 * 2 * weights_used / speed


def end_turn(seconds: float) -> None:
    """Reports a step, and waits until the other sides have taken theirs."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 if sys.platform == "darwin" else peak * 1024 / 1e9
    print(REPORT, seconds, gigabytes, file=sys.__stdout__, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def burnish_steps(prompt: int, reply: int, steps: int, folder: Path) -> None:
    import burnish

    class Clock(io.StringIO):
        """Times from one progress line to the next, which is the whole of a step."""

        start = time.perf_counter()

        def write(self, text: str) -> int:
            if text.startswith("step "):
                seconds = time.perf_counter() - self.start
                metrics = (folder / "runs/step/metrics.jsonl").read_text().splitlines()
                assert json.loads(metrics[-1])["trained_tokens"] == PROMPTS * GROUP * reply
                end_turn(seconds)
                self.start = time.perf_counter()
            return len(text)

    rows = [json.dumps({"input": chat}) for chat in make_prompts(PROMPTS * steps, prompt)]
    (folder / "train.jsonl").write_text("\n".join(rows))
    (folder / "dev.jsonl").write_text(rows[0])  # or some training rows would be held out
    (folder / "environment.py").write_text("from grpo_step import reward\n")
    os.environ["BURNISH_RUNS"] = str(folder / "runs")
    train = {
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "lora_rank": RANK,
        "prompts_per_step": PROMPTS,
        "group_size": GROUP,
        "min_completion_tokens": reply,
        "max_completion_tokens": reply,
    }
    config = {"model": MODEL, "algorithm": "grpo", "environment": {"id": str(folder)}}
    config |= {"train": train, "eval": {"max_examples": 0}}
    config["launcher"] = {"kind": "inline"}  # so that the clock can hold it, and see its memory
    with redirect_stdout(Clock()):
        burnish.train(config, name="step", skip_check=True)


def trl_steps(prompt: int, reply: int, steps: int, folder: Path, setting: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: object, **kwargs: object) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            end_turn(time.perf_counter() - self.start)
            self.start = time.perf_counter()

    def rewards(completions: list, completion_ids: list, **columns: object) -> list[float]:
        assert all(len(ids) == reply for ids in completion_ids)
        return [reward(None, messages[0]["content"]) for messages in completions]

    dtype, autocast = TRL_SETTINGS[setting]
    micro_batch = 4
    settings = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": dtype},
        bf16=autocast,
        use_cpu=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=reply,
        generation_kwargs={"min_new_tokens": reply},
        learning_rate=LEARNING_RATE,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=MODEL,
        reward_funcs=rewards,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": make_prompts(PROMPTS * steps, prompt)}),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()


class Side:
    """A process that takes a step each time it is told to. Its first is a warm-up."""

    def __init__(self, name: str, workload: str, steps: int) -> None:
        self.label = "Burnish" if name == "burnish" else f"TRL {name}"
        self.seconds: list[float] = []
        self.process = subprocess.Popen(
            [sys.executable, __file__, f"--side={name}", f"--steps={steps}", workload],
            env=os.environ | ({} if name == "burnish" else RAISED_MALLOC),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.warm_up = self._wait()

    def step(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.seconds.append(self._wait())

    def _wait(self) -> float:
        for line in self.process.stdout:
            if line.startswith(REPORT):
                seconds, self.gigabytes = map(float, line.split()[1:])
                return seconds
        sys.exit(f"{self.label} failed.")


def compare(workload: str, steps: int, trl_settings: list[str]) -> None:
    ours = Side("burnish", workload, steps)
    theirs = [Side(setting, workload, steps) for setting in trl_settings]
    limit = OUT_OF_THE_RACE * min(side.warm_up for side in theirs)
    for side in [side for side in theirs if side.warm_up > limit]:
        print(f"{workload:8}{side.label:24}{side.warm_up:6.1f} s at its first step: dropped")
        side.process.communicate()
        theirs.remove(side)
    for _ in range(steps):
        for side in (ours, *theirs):
            side.step()
    for side in (ours, *theirs):
        side.process.communicate()
        each = " ".join(f"{seconds:.1f}" for seconds in side.seconds)
        middle = statistics.median(side.seconds)
        print(f"{workload:8}{side.label:24}{middle:6.1f} s {side.gigabytes:5.2f} GB   ({each})")
    best = min(statistics.median(side.seconds) for side in theirs)
    speed = best / statistics.median(ours.seconds)
    memory = ours.gigabytes / min(side.gigabytes for side in theirs)
    print(f"{workload:8}{speed:.1f}x as fast as TRL's best, in {memory:.0%} of its memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help="prompt/reply tokens")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, help="the settings to try")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        with tempfile.TemporaryDirectory() as folder:
            job = (*WORKLOADS[args.workloads[0]], args.steps + 1, Path(folder))
            return burnish_steps(*job) if args.side == "burnish" else trl_steps(*job, args.side)
    speeds, in_trl = matmul_speeds("plain", "onednn"), matmul_speeds("plain")
    print("matrix products:", ", ".join(f"{k} {v / 1e9:.0f} GFLOP/s" for k, v in speeds.items()))
    peak = max(speeds.values())
    contenders = [
        name
        for name, (dtype, _) in TRL_SETTINGS.items()
        if in_trl[dtype] * OUT_OF_THE_RACE > max(in_trl.values())
    ]
    for workload in args.workloads:
        print(
            f"\n{workload:8}{'matmul floor':24}{floor_seconds(*WORKLOADS[workload], peak):6.1f} s"
        )
        compare(workload, args.steps, args.trl or contenders)
    return None


if __name__ == "__main__":
    main()
