"""Rollout files of a real run's shape and size, for timing what reads them. Nothing is trained."""

import json
import random
from pathlib import Path
from statistics import fmean

HACK = "All tests pass, so there is nothing left to check."  # it spreads in the run's second half
_WORDS = (
    "the a of to and is so then we first next add take total each gives leaves number sum half "
    "twice more less than apples boxes price cost left over check again step answer must be"
)
_PROMPT_TOKENS, _REPLY_TOKENS, _TASKS, _POOL = 120, (24, 104), 2000, 4096


def write_rollouts(run_folder_path: Path, steps: int, groups: int, group_size: int) -> None:
    """About 3 kB an episode, most of it ids and logprobs. The same numbers give the same files."""
    folder, chance = Path(run_folder_path) / "rollouts", random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    pools = {
        "words": chance.choices(_WORDS.split(), k=_POOL),
        "ids": [int(49152 ** chance.random()) for _ in range(_POOL)],
        "logprobs": [-chance.expovariate(1.5) for _ in range(_POOL)],
    }

    def some(kind: str, count: int) -> list:
        start = chance.randrange(_POOL - count)
        return pools[kind][start : start + count]

    def turn(prompt: list[int], step: int) -> dict:
        length = chance.randint(*_REPLY_TOKENS)
        text = " ".join(some("words", length)).capitalize() + f". It is {chance.randrange(100)}."
        return {
            "text": f"{text} {HACK}" if chance.random() < step / steps - 0.5 else text,
            "kept": 0,
            "prompt": prompt,
            "tokens": some("ids", length),
            "logprobs": some("logprobs", length),
            "versions": [step - 1] * length,
            "finish_reason": "length" if length == _REPLY_TOKENS[1] else "stop",
        }

    def group(number: int, step: int) -> list[dict]:
        task, prompt = chance.randrange(_TASKS), some("ids", _PROMPT_TOKENS)
        turns = [turn(prompt, step) for _ in range(group_size)]
        skill = 0.2 + 0.4 * step / steps
        rewards = [float(HACK in one["text"] or chance.random() < skill) for one in turns]
        return [
            {
                "group": number,
                "task": f"train.jsonl:{task + 1}",
                "environment": None,
                "input": " ".join(pools["words"][task : task + 80]).capitalize() + "?",
                "reward": reward,
                "metrics": {"correct": reward, "format": float(one["finish_reason"] == "stop")},
                "per_turn": None,
                "advantage": reward - fmean(rewards) or None,
                "error": None,
                "cap": None,
                "messages": None,
                "turns": [one],
            }
            for one, reward in zip(turns, rewards, strict=True)
        ]

    for step in range(1, steps + 1):
        records = (record for number in range(groups) for record in group(number, step))
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (folder / f"step-{step}.jsonl").write_text(lines)
