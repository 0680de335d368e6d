"""The demo over three seeds, against baselines that a change of format alone could not beat.

    python benchmarks/demo_seeds.py

The base model's replies come from transformers, with room to finish, and are read leniently.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

from command import timed_train
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish import Task
from burnish.envs.builtin.facts import CITIES, lookup

CONFIG = Path(__file__).resolve().parent.parent / "examples/demo.toml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOM_TOKENS = 128


def base_replies(tasks: list[Task]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    chats = [[{"role": "user", "content": task.input}] for task in tasks]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**batch, max_new_tokens=ROOM_TOKENS, do_sample=False)
    return tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :])


def baselines() -> dict[str, float]:
    tasks = list(lookup().tasks("dev"))
    answers = [task.output.lower() for task in tasks]
    named = [re.findall("|".join(CITIES).lower(), reply.lower()) for reply in base_replies(tasks)]
    pairs = list(zip(answers, named, strict=True))
    return {
        "best constant answer": Counter(answers).most_common(1)[0][1] / len(answers),
        "base, first city named": fmean(cities[:1] == [answer] for answer, cities in pairs),
        "base, last city named": fmean(cities[-1:] == [answer] for answer, cities in pairs),
        "base, right city anywhere": fmean(answer in cities for answer, cities in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[42, 1, 2])
    seeds = parser.parse_args().seeds
    scores = baselines()
    for name, score in scores.items():
        print(f"{name:28}{score:6.1%}", flush=True)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as runs:
            verdict, seconds = timed_train(CONFIG, Path(runs), [f"seed={seed}"])
        base, tuned = verdict["base"]["score"], verdict["tuned"]["score"]
        gain = 100 * (tuned - max(base, *scores.values()))
        print(
            f"seed {seed}: {base:.1%} -> {tuned:.1%}, {gain:+.1f} points over the best baseline, "
            f"in {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
