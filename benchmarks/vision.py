"""A short SFT run and a short GRPO run of SmolVLM-256M, on generated pictures of shapes.

    python benchmarks/vision.py [--only sft|grpo] [--set KEY=VALUE]...

Every row asks the same, so only the picture tells the answer, such as `red circle`. The base
model mostly names the colour alone, but samples both often enough for GRPO to see a difference.
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from command import timed_train
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
CORNERS = {"circle": 64, "square": 4, "triangle": 3}
ROWS = {"train": 24, "dev": 24}  # few, because the vision tower takes a second for each on a CPU
SIDE = 128
QUESTION = "Name the colour and the shape, in two words."
CONFIG = """
model = "HuggingFaceTB/SmolVLM-256M-Instruct"
algorithm = "{algorithm}"

[image_processor]
do_image_splitting = false

[environment]
id = "shapes"

[train]
max_completion_tokens = 8
{train}
"""
TRAIN = {
    "sft": "max_steps = 12\nbatch_size = 4",
    "grpo": "max_steps = 8\nprompts_per_step = 3\ngroup_size = 8",
}
REWARD = """
import re

def reward(task, reply):
    words = [word for word in re.findall(r"\\w+", reply.lower()) if word != "and"]
    return float(words == task.output.split())
"""


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    image, radius = Image.new("RGB", (SIDE, SIDE), "white"), rng.randint(28, 48)
    centre = [rng.randint(radius, SIDE - radius) for _ in "xy"]
    ImageDraw.Draw(image).regular_polygon((centre, radius), CORNERS[shape], fill=colour)
    return image


def write_shapes(folder: Path) -> None:
    folder.mkdir()
    (folder / "environment.py").write_text(REWARD)
    rng = random.Random(0)
    for split, count in ROWS.items():
        kinds = itertools.islice(itertools.cycle(itertools.product(COLOURS, CORNERS)), count)
        with (folder / f"{split}.jsonl").open("w") as rows:
            for number, (colour, shape) in enumerate(kinds):
                draw(colour, shape, rng).save(folder / (name := f"{split}-{number}.png"))
                row = {"input": QUESTION, "image": name, "output": f"{colour} {shape}"}
                print(json.dumps(row), file=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TRAIN)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_shapes(Path(folder, "shapes"))
        for algorithm in [args.only] if args.only else TRAIN:
            config = Path(folder, f"{algorithm}.toml")
            config.write_text(CONFIG.format(algorithm=algorithm, train=TRAIN[algorithm]))
            verdict, seconds = timed_train(config, Path(folder), args.set)
            low, high = verdict["interval"]
            print(
                f"{algorithm}: {verdict['verdict']} after {verdict['steps']} steps, on "
                f"{verdict['n']} new pictures: {verdict['base']['score']:.1%} -> "
                f"{verdict['tuned']['score']:.1%} (gain {low:.1%} to {high:.1%}) in {seconds:.0f} s"
            )


if __name__ == "__main__":
    main()
