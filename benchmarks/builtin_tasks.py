"""The game and the tool task, against the best that a policy can do without playing them properly.

    python benchmarks/builtin_tasks.py
    python benchmarks/builtin_tasks.py --only guess 42

Each baseline is chosen with knowledge of the held-out answers, and scored by the environment.
"""

import argparse
import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from command import timed_train

from burnish import Environment, Reward, Task
from burnish.envs.builtin import Guess, Parcels
from burnish.envs.builtin.guess import GUESSES
from burnish.messages import make_reply

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def scripted_score(environment: Environment, script: Callable[[Task], Sequence[object]]) -> float:
    """The held-out score of a policy that says its lines, whatever it is told."""

    async def play(task: Task) -> float:
        lines = iter(script(task))

        async def policy(messages, tools=None):
            return make_reply(str(next(lines)))

        result = await environment.run(task, policy)
        return result.score if isinstance(result, Reward) else result

    return fmean(asyncio.run(play(task)) for task in environment.tasks("dev"))


def commonest(tasks: Sequence[Task], fact: str, count: int) -> list[object]:
    return [value for value, _ in Counter(task.metadata[fact] for task in tasks).most_common(count)]


def guess_baselines() -> dict[str, float]:
    game = Guess()
    tasks = game.tasks("dev")
    likeliest = commonest(tasks, "secret", GUESSES)

    def likeliest_in_range(task: Task) -> list[object]:
        return commonest([other for other in tasks if other.input == task.input], "secret", GUESSES)

    return {
        "best constant answer": scripted_score(game, lambda task: likeliest[:1] * GUESSES),
        "best fixed sequence": scripted_score(game, lambda task: likeliest),
        "best that ignores the hints": scripted_score(game, likeliest_in_range),
    }


def parcels_baselines() -> dict[str, float]:
    parcels = Parcels()
    likeliest = commonest(parcels.tasks("dev"), "city", 1)
    return {"best constant answer": scripted_score(parcels, lambda task: likeliest)}


BASELINES = {"guess": guess_baselines, "parcels": parcels_baselines}


def measure(name: str, seeds: list[int]) -> None:
    scores = BASELINES[name]()
    for baseline, score in scores.items():
        print(f"{name}, {baseline}: {score:.1%}", flush=True)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as runs:
            verdict, seconds = timed_train(EXAMPLES / f"{name}.toml", Path(runs), [f"seed={seed}"])
        base, tuned = verdict["base"]["score"], verdict["tuned"]["score"]
        gain = 100 * (tuned - max(base, *scores.values()))
        print(
            f"{name}, seed {seed}: {base:.1%} -> {tuned:.1%} on {verdict['n']} tasks, "
            f"{gain:+.1f} points over the best baseline, in {seconds:.0f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[42, 1, 2])
    parser.add_argument("--only", choices=BASELINES)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else BASELINES:
        measure(name, arguments.seeds)


if __name__ == "__main__":
    main()
