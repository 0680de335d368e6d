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
    args = parser.parse_args()
    restaurants = Restaurants(args.data, args.runs)
    for name in args.only:
        settings = ("train.max_examples=1000", SHORT_REPLIES, *KINDS[name])
        verdict, _ = restaurants.train(name, LARGE, "sft", *settings)
        peak = max(line["memory_bytes"] for line in restaurants.lines(name, "usage.jsonl"))
        print(
            f"{name}: {verdict['base']['score']:.1%} -> {verdict['tuned']['score']:.1%}, "
            f"loss {verdict['tuned']['loss']:.4f}, at most {peak / 1e9:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
