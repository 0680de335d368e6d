"""How a GRPO step's time and memory grow with its batch, its prompts and its turns.

python benchmarks/scaling.py [size] [turns] [length] [start]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from restaurants import SMALL
from speed import read_shape
from turns import Clock, Side
from workloads import WORKLOADS, Workload

DEMO = Path(__file__).resolve().parent.parent / "examples/demo.toml"
BASE = WORKLOADS["256/32"]
LENGTHS = (8192, 16_384, 32_768)
CASES = {
    "size": {
        "256/32": BASE,
        "10 x the batch": replace(BASE, per_step=10 * BASE.per_step),
        "10 x the prompt": replace(BASE, prompt=10 * BASE.prompt),
    },
    "turns": {f"{n} turn(s)": Workload("grpo", 4, 64, 16, turns=n) for n in (1, 2, 4, 8)},
    "length": {f"{n:,} tokens": Workload("grpo", 1, n - 32, 32) for n in LENGTHS},
}


def operations(shape, side: Side) -> float:
    """Of one pass over the distinct tokens, with each one's attention to those before it."""
    blocks = sum(outputs * inputs for outputs, inputs in shape.linear_shapes.values())
    attention = 2 * shape.layers * shape.heads * shape.head_width
    each = {"distinct": blocks, "targets": shape.vocabulary * shape.width, "pairs": attention}
    return 2 * sum(side.median(count) * products for count, products in each.items())


def grow(part: str, model: str, kernel: str) -> None:
    headings = ("step, s", "growth", "arithmetic", "distinct", "unshared", "peak, GB", "planned")
    print(f"\n{part:18}{''.join(f'{heading:>11}' for heading in headings)}", flush=True)
    shape, first = read_shape(model), None
    for name in CASES[part]:
        options = [f"--case={name}", f"--model={model}", f"--kernel={kernel}"]
        side = Side(name, [__file__, part, *options], {})
        side.step()
        side.end()
        first = first or side
        times = (
            side.median(),
            side.median() / first.median(),
            operations(shape, side) / operations(shape, first),
        )
        print(
            f"{name:18}",
            *(f"{number:11.1f}" for number in times),
            *(f"{side.median(count):11,.0f}" for count in ("distinct", "unshared")),
            f"{side.gigabytes:11.2f}{side.median('planned'):11.1f}",
            sep="",
            flush=True,
        )


def take_case(work: Workload, model: str, kernel: str) -> None:
    import our_side

    with tempfile.TemporaryDirectory() as folder:
        rows, compute = work.rows(model, 2, None), {"device": "cpu", "kernel": kernel}
        our_side.train(model, compute, work, rows, Path(folder), Clock("cpu"))


def save_random_model(folder: str) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(SMALL, model_max_length=max(LENGTHS))
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=1024,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=max(LENGTHS),
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def start_up() -> float:
    """Seconds from the demo's command to the start of its first step, without an evaluation."""
    command = [sys.executable, "-m", "burnish", "train", str(DEMO), "--skip-check"]
    command += ["--set=train.max_steps=1", "--set=eval.max_examples=0"]
    with tempfile.TemporaryDirectory() as runs:
        options = {"env": os.environ | {"BURNISH_RUNS": runs}, "stdout": subprocess.PIPE}
        started = time.perf_counter()
        with subprocess.Popen(command, text=True, **options) as process:
            ends = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
        (metrics,) = Path(runs).glob("*/metrics.jsonl")
        return ends[0] - started - json.loads(metrics.read_text().splitlines()[0])["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--model", default=SMALL, help="for size and turns")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - {*CASES, "start"}:
        parser.error(f"no part is called {unknown.pop()!r}")
    if args.case:
        return take_case(CASES[args.parts[0]][args.case], args.model, args.kernel)
    for part in args.parts or [*CASES, "start"]:
        if part == "start":
            _cold, *warm = (start_up() for _ in range(4))
            print(f"\nThe first step starts after {statistics.median(warm):.1f} s.")
        elif part == "length":
            with tempfile.TemporaryDirectory() as folder:
                save_random_model(folder)
                grow(part, folder, args.kernel)
        else:
            grow(part, args.model, args.kernel)
    return None


if __name__ == "__main__":
    main()
