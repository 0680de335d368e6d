"""SFT of the 360M model on 1,000 restaurant bookings, with its frozen weights whole and rounded.

    python benchmarks/quantisation.py DATA_FOLDER RUNS_FOLDER [--only 4bit]

Finished runs in RUNS_FOLDER are reused.
"""

import argparse
from pathlib import Path

from restaurants import LARGE, SHORT_REPLIES, Restaurants

KINDS = {
    "sft360": [],
    "plain": ["compute.kernel=plain"],
    "8bit": ["compute.quantization=8bit"],
    "4bit": ["compute.quantization=4bit"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--memory", action="store_true", help="only 8 steps, and no evaluation")
    args = parser.parse_args()
    restaurants = Restaurants(args.data, args.runs)
    for name in args.only:
        settings = ("train.max_examples=1000", SHORT_REPLIES, *KINDS[name])
        if args.memory:
            name, settings = (
                f"{name}-memory",
                (*settings, "train.max_steps=8", "eval.max_examples=0"),
            )
        verdict, _ = restaurants.train(name, LARGE, "sft", *settings)
        peak = max(line["memory_bytes"] for line in restaurants.lines(name, "usage.jsonl"))
        base, tuned = verdict["base"], verdict["tuned"]
        scores = "" if args.memory else f"{base['score']:.1%} -> {tuned['score']:.1%}, "
        print(f"{name}: {scores}at most {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
