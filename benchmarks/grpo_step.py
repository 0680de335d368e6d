"""One whole GRPO step in Burnish and in TRL: the same model, LoRA, prompts and reply lengths.

    python benchmarks/grpo_step.py

Each measurement has a process to itself, so that its peak memory is its own.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from itertools import pairwise
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, RANK, LEARNING_RATE = 4, 8, 16, 1e-5
WORKLOADS = {"256/32": (256, 32), "64/128": (64, 128)}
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


def burnish_steps(prompt: int, reply: int, steps: int, folder: Path) -> list[float]:
    import burnish

    rows = [json.dumps({"input": chat}) for chat in make_prompts(PROMPTS * steps, prompt)]
    (folder / "train.jsonl").write_text("\n".join(rows))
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
    burnish.train(config | {"train": train, "eval": {"max_examples": 0}}, name="step", quiet=True)
    metrics = (folder / "runs/step/metrics.jsonl").read_text().splitlines()
    lines = [json.loads(line) for line in metrics]
    assert all(line["trained_tokens"] == PROMPTS * GROUP * reply for line in lines)
    return [line["seconds"] for line in lines]


def trl_steps(prompt: int, reply: int, steps: int, folder: Path, setting: str) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: object, **kwargs: object) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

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
    return [end - start for start, end in pairwise(times)]


def measure_here(side: str, workload: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = (*WORKLOADS[workload], steps + 1, Path(folder))
        seconds = burnish_steps(*job) if side == "burnish" else trl_steps(*job, side)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 if sys.platform == "darwin" else peak * 1024 / 1e9
    print(json.dumps([statistics.median(seconds[1:]), gigabytes]))


def measure(side: str, workload: str, steps: int) -> tuple[float, float]:
    command = [sys.executable, __file__, f"--side={side}", f"--steps={steps}", workload]
    environment = os.environ | ({} if side == "burnish" else RAISED_MALLOC)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, gigabytes = json.loads(done.stdout.splitlines()[-1])
    label = "Burnish" if side == "burnish" else f"TRL {side}"
    print(f"{workload:8}{label:24}{seconds:7.2f} s{gigabytes:7.2f} GB", flush=True)
    return seconds, gigabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help="prompt/reply tokens")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--side", help="measure one side only: burnish, or a TRL setting")
    args = parser.parse_args()
    for workload in args.workloads:
        if args.side:
            measure_here(args.side, workload, args.steps)
            continue
        seconds, gigabytes = measure("burnish", workload, args.steps)
        trl = [measure(setting, workload, args.steps) for setting in args.trl]
        speed, memory = min(s for s, _ in trl) / seconds, gigabytes / min(g for _, g in trl)
        print(f"{workload:8}{speed:.1f}x as fast as TRL's best, in {memory:.0%} of its memory\n")


if __name__ == "__main__":
    main()
