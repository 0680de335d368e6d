"""Whole steps in Burnish and in TRL at its best, beside the floor that matrix products set.

    python benchmarks/speed.py [WORKLOAD]... [--data FOLDER] [--model M] [--device D]

FOLDER holds gsm8k/ and restaurant8k/, each with a train.jsonl.
"""

import argparse
import sys
import tempfile
import timeit
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from restaurants import SMALL
from their_side import RIVALS
from turns import Clock, Side
from workloads import WORKLOADS

OUT_OF_THE_RACE = 1.5  # a rival's dtype or setting is skipped if it proves this much slower
# Without these, glibc returns freed tensors to the system and TRL spends half its step on faults.
RAISED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**31 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
PASSES = {"grpo": 3, "sft": 2, "sample": 1}


def read_shape(model: str):
    from burnish.config.schema import ComputeConfig
    from burnish.model.blueprint import Blueprint
    from burnish.model.source import ModelSource

    return Blueprint.read(ModelSource.find(model), ComputeConfig()).shape


def product_speeds(shape, device: str) -> dict[tuple[str, str], float]:
    """The most operations a second of each kernel and dtype, on a block's largest matrix."""
    import torch

    from burnish.model.hardware import keep_freed_memory
    from burnish.model.placement import DTYPES_OF, Placement

    def product(kernel, x: torch.Tensor) -> None:
        kernel.forward(x)[0, 0].item()

    keep_freed_memory()
    speeds, rows = {}, 256 if device == "cpu" else 16_384
    for placement in (Placement(device, d, k) for k, own in DTYPES_OF.items() for d in own):
        if placement == placement.for_products and not placement.obstacle():
            ones = partial(torch.ones, device=device, dtype=placement.torch_dtype)
            kernel = placement.operations().kernel(ones(2 * shape.mlp_width, shape.width), None)
            timed = partial(product, kernel, ones(rows, shape.width))
            seconds = min(timeit.repeat(timed, number=1, repeat=30))
            speeds[placement.kernel, placement.dtype] = (
                4 * rows * shape.mlp_width * shape.width / seconds
            )
    return speeds


def floor_seconds(shape, ours: Side, passes: int, speed: float) -> float:
    """Each pass takes the distinct tokens through the blocks, and the targets through the head."""
    blocks = sum(outputs * inputs for outputs, inputs in shape.linear_shapes.values())
    head = shape.vocabulary * shape.width
    return passes * 2 * (ours.median("distinct") * blocks + ours.median("targets") * head) / speed


def contenders(kind: str, device: str, speeds: dict[tuple[str, str], float]) -> list[str]:
    in_torch = {dtype: speed for (kernel, dtype), speed in speeds.items() if kernel == "plain"}
    return [
        name
        for name, rival in RIVALS.items()
        if in_torch.get(rival.dtype, 0) * OUT_OF_THE_RACE > max(in_torch.values())
        and (not rival.package or (device.startswith("cuda") and find_spec(rival.package)))
        and not (rival.autocast and kind == "sample")
        and not (rival.package == "vllm" and kind == "sft")
    ]


def race(name: str, device: str, steps: int, rivals: list[str]) -> tuple[Side, list[Side]]:
    def side(label: str, key: str, variables: dict[str, str]) -> Side:
        arguments = [__file__, *sys.argv[1:], f"--side={key}", f"--only={name}", f"--steps={steps}"]
        return Side(label, arguments, variables)

    library = "generate" if WORKLOADS[name].kind == "sample" else "TRL"
    ours = side("Burnish", "burnish", {})
    theirs = [side(f"{library} {rival}", rival, RAISED_MALLOC) for rival in rivals]
    limit = OUT_OF_THE_RACE * min((one.warm_up for one in theirs), default=0)
    # A GPU's first step is mostly compiling, which says little about the next.
    for slow in [one for one in theirs if one.warm_up > limit and device == "cpu"]:
        print(f"  {slow.label} is dropped: its first step took {slow.warm_up:.1f} s")
        slow.end()
        theirs.remove(slow)
    for _ in range(steps):
        for one in (ours, *theirs):
            one.step()
    for one in (ours, *theirs):
        one.end()
    return ours, theirs


def show(side: Side) -> None:
    whole, sampling, update = map(side.median, ("seconds", "sampling", "update"))
    rest = max(0, whole - sampling - update)
    tokens = f"{side.median('targets'):,.0f}" if side.median("targets") else ""
    each = " ".join(f"{report['seconds']:.2f}" for report in side.reports)
    times = "".join(f"{seconds:10.2f}" for seconds in (whole, sampling, update, rest))
    print(f"  {side.label:24}{times}{side.gigabytes:10.2f}{tokens:>10}   {each}")


def compare(args: argparse.Namespace) -> None:
    shape = read_shape(args.model)
    speeds = product_speeds(shape, args.device)
    print("GFLOP/s:", ", ".join(f"{k} {d} {speed / 1e9:,.0f}" for (k, d), speed in speeds.items()))
    for name in args.workloads or WORKLOADS:
        work = WORKLOADS[name]
        if work.data and not args.data:
            print(f"\n{name} is skipped: it needs --data.")
            continue
        headings = ("step, s", "sampling", "update", "rest", "peak, GB", "targets")
        print(f"\n{name:26}{''.join(f'{heading:>10}' for heading in headings)}   each step")
        rivals = contenders(work.kind, args.device, speeds) if args.rivals is None else args.rivals
        ours, theirs = race(name, args.device, args.steps or work.steps, rivals)
        for side in (ours, *theirs):
            show(side)
        floor = floor_seconds(shape, ours, PASSES[work.kind], max(speeds.values()))
        print(f"  {'matmul floor':24}{floor:10.2f}")
        if mismatch := ours.median("mismatch"):
            print(f"  Burnish's sampler and learner differ by {mismatch:.1e} in a logprob.")
        if theirs:
            speed = min(side.median() for side in theirs) / ours.median()
            memory = ours.gigabytes / min(side.gigabytes for side in theirs)
            print(f"  {speed:.1f}x as fast as the best of them, in {memory:.0%} of the memory")
        sys.stdout.flush()


def take_side(args: argparse.Namespace) -> None:
    if args.side == "burnish":
        import our_side as module

        how = ({"device": args.device, "dtype": args.dtype, "kernel": args.kernel},)
    else:
        import their_side as module

        how = (args.device, replace(RIVALS[args.side], micro_batch=args.micro_batch))
    work, clock = WORKLOADS[args.only], Clock(args.device)
    rows = work.rows(args.model, args.steps + 1, args.data)
    if work.kind == "sample":
        return module.sample(args.model, *how, work, [chat for chat, _ in rows], clock)
    with tempfile.TemporaryDirectory() as folder:
        return module.train(args.model, *how, work, rows, Path(folder), clock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default, all of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="auto", help="Burnish's")
    parser.add_argument("--kernel", default="auto", help="Burnish's")
    parser.add_argument("--steps", type=int, help="timed steps, after one to warm up")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, help="by default, any that may win")
    parser.add_argument("--micro-batch", type=int, choices=(1, 2, 4, 8, 16), help="the rivals'")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {unknown.pop()!r}")
    (take_side if args.side else compare)(args)


if __name__ == "__main__":
    main()
