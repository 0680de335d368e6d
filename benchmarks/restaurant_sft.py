"""SFT with default settings on 2,000 restaurant bookings, timed from start to verdict.

    python benchmarks/restaurant_sft.py DATA_FOLDER

The folder holds train.jsonl and dev.jsonl: see docs/benchmarks.md.
"""

import argparse
import tempfile
from pathlib import Path

from restaurants import SMALL, Restaurants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = ("train.max_examples=2000", *args.set)
        verdict, seconds = Restaurants(args.data, Path(folder)).train(
            "sft", SMALL, "sft", *settings
        )
    low, high = verdict["interval"]
    print(
        f"exact on {verdict['n']} dev rows: {verdict['base']['score']:.1%} -> "
        f"{verdict['tuned']['score']:.1%} (gain {low:.1%} to {high:.1%}) in {seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
