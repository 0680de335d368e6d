"""SFT with default settings on 2,000 restaurant bookings, timed from start to verdict.

    python benchmarks/restaurant_sft.py DATA_FOLDER

The folder holds train.jsonl and dev.jsonl: see docs/benchmarks.md.
"""

import argparse
import json
import tempfile
from pathlib import Path

from command import timed_train

SYSTEM = (
    "Extract the booking details as JSON. Keys: date, time, people, first_name, last_name. "
    "Leave out what the caller did not say."
)
CONFIG = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
algorithm = "sft"

[environment]
id = {data}
params = {{ reward = "json", system = "{system}" }}

[train]
max_examples = 2000
epochs = 1
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "bookings.toml")
        config.write_text(CONFIG.format(data=json.dumps(str(args.data.resolve())), system=SYSTEM))
        verdict, seconds = timed_train(config, Path(folder), args.set)
    low, high = verdict["interval"]
    print(
        f"exact on {verdict['n']} dev rows: {verdict['base']['score']:.1%} -> "
        f"{verdict['tuned']['score']:.1%} (gain {low:.1%} to {high:.1%}) in {seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
