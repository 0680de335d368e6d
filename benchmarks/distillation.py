"""Three teachers learn the restaurant bookings by SFT, and teach a student that sees no labels.

    python benchmarks/distillation.py DATA_FOLDER RUNS_FOLDER [--only 135]

Finished runs in RUNS_FOLDER are reused.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import fmean

from restaurants import LARGE, SHORT_REPLIES, SMALL, Restaurants

# Each teacher's model and settings, and then its student's settings.
TEACHERS = {
    "135": (SMALL, ["train.max_examples=2000"], ["train.max_steps=100"]),
    "360": (LARGE, ["train.max_examples=1000"], ["train.max_steps=50", SHORT_REPLIES]),
    "gpt2": (
        "distilbert/distilgpt2",
        ["train.max_examples=1000", "chat_template=plain"],
        ["train.max_steps=100", SHORT_REPLIES],
    ),
}
ENDS = 5  # steps


def without_labels(data: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    rows = map(json.loads, (data / "train.jsonl").read_text().splitlines())
    prompts = (json.dumps({"input": row["input"]}) + "\n" for row in rows)
    (folder / "train.jsonl").write_text("".join(prompts))
    shutil.copyfile(data / "dev.jsonl", folder / "dev.jsonl")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--only", nargs="+", choices=TEACHERS, default=TEACHERS)
    args = parser.parse_args()
    labelled = Restaurants(args.data, args.runs)
    unlabelled = Restaurants(without_labels(args.data, args.runs / "prompts"), args.runs)
    for name in args.only:
        model, own, students = TEACHERS[name]
        teacher, _ = labelled.train(f"sft{name}", model, "sft", SHORT_REPLIES, *own)
        settings = (f"train.teacher_model=sft{name}", "train.prompts_per_step=16", *students)
        student, _ = unlabelled.train(f"opd{name}", SMALL, "opd", *settings)
        steps = unlabelled.lines(f"opd{name}", "metrics.jsonl")
        first, last = (
            fmean(s["divergence"] for s in some) for some in (steps[:ENDS], steps[-ENDS:])
        )
        taught, base, tuned = teacher["tuned"], student["base"], student["tuned"]
        print(
            f"{model}: teacher {taught['score']:.1%}, student {base['score']:.1%} -> "
            f"{tuned['score']:.1%} ({tuned['score'] / taught['score']:.0%} of the teacher's), "
            f"divergence {first:.3f} -> {last:.3f}, cut off {base['truncated']} -> "
            f"{tuned['truncated']} of {student['n']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
