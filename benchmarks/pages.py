"""Times every page of a real `burnish ui` until Chromium has loaded and drawn it.

    python benchmarks/pages.py [--team]

There are 1,000 runs. One has 100,000 rollouts, 2,000 held-out tasks and a log of 50 MB. The first
visit to a page is the first that the server and the browser see of it, but its files have just been
written, so the system has them in memory. Nothing is trained: a real run's records are rewritten.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from rollout_records import HACK, write_rollouts

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from browser import NO_CHROMIUM, chromium, find_chromium
from dashboard import opened, ui
from reported import ARMS, loophole_run
from team import ServerProcess

GROUPS, GROUP_SIZE, HELD_OUT, LOG_BYTES, OVERLAID = 10, 8, 2000, 50_000_000, 12
DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_runs(folder: Path, runs: int, steps: int) -> None:
    large = loophole_run(folder / "large", "vanilla", 0, steps, HELD_OUT)
    shutil.rmtree(large / "rollouts")
    write_rollouts(large, steps, GROUPS, GROUP_SIZE)
    line = "step 1/1  reward 0.125  length 64  entropy 2.47  1,802 tokens/s  reply: It is 42.\n"
    (large / "log.txt").write_text(line * (LOG_BYTES // len(line)))
    for number in range(1, runs):
        path = folder / f"run-{number}"
        if number <= OVERLAID:
            loophole_run(path, list(ARMS)[number % len(ARMS)], number, steps=200, tasks=200)
        else:
            shutil.copytree(folder / f"run-{number % OVERLAID + 1}", path, copy_function=os.link)


def pages(steps: int) -> dict[str, str]:
    overlaid = urlencode([("run", f"run-{number + 1}") for number in range(OVERLAID)])
    rollouts = "/runs/large/rollouts"
    return {
        "the list of runs": "/",
        "searched, sorted and paged": "/?q=run-&sort=change&page=2",
        "a run's overview": "/runs/large",
        "held-out tasks": "/runs/large/held-out",
        "filtered and searched": "/runs/large/held-out?show=gained&q=rome",
        "chat": "/runs/large/chat",
        "checkpoints": "/runs/large/checkpoints",
        "config": "/runs/large/config",
        "log": "/runs/large/log",
        f"{OVERLAID} runs overlaid": f"/compare?{overlaid}",
        "rollouts": rollouts,
        "of some steps, by reward": f"{rollouts}?from_step=10&to_step=50&min_reward=1",
        "a common phrase": f"{rollouts}?{urlencode({'q': HACK[:14]})}",
        "a phrase that none has": f"{rollouts}?q=zebra",
        "by status": f"{rollouts}?status=cut-off",
        "ranked by advantage": f"{rollouts}?order=advantage",
        "one group": f"{rollouts}/{steps // 2}/1",
    }


def seconds_to_open(page, address: str) -> tuple[float, float]:
    """Until it is drawn, and until a search that goes on within it has covered every step."""
    start = time.perf_counter()
    response = page.goto(address)
    page.evaluate(DRAWN)
    seconds = time.perf_counter() - start
    if not response.ok:
        sys.exit(f"{address} answered with status {response.status}")
    if not page.evaluate("!!document.querySelector('[data-searching]')"):
        return seconds, seconds
    page.wait_for_selector("#findings:not([data-searching])", timeout=120_000)
    return seconds, time.perf_counter() - start


@contextmanager
def served(folder: Path, to_a_team: bool) -> Iterator[tuple[str, str | None]]:
    """Its address, and the key that it asks for."""
    if to_a_team:
        with ServerProcess(folder) as server:
            yield server.url, server.admin
    else:
        with ui(folder / "runs") as url:
            yield url, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rollouts", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5, help="later visits to each page")
    parser.add_argument("--team", action="store_true", help="time `burnish server` instead")
    given = parser.parse_args()
    if not find_chromium():
        parser.error(NO_CHROMIUM)
    if given.runs <= OVERLAID or given.rollouts < 4000 or given.repeats < 1:
        parser.error(f"it takes over {OVERLAID} runs, 4,000 rollouts and one repeat")
    steps = given.rollouts // (GROUPS * GROUP_SIZE)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        write_runs(Path(folder, "runs"), given.runs, steps)
        start = time.perf_counter()
        with served(Path(folder), given.team) as (url, key):
            print(f"{given.runs:,} runs and {steps * GROUPS * GROUP_SIZE:,} rollouts")
            print(f"It was ready in {time.perf_counter() - start:.2f} s\n")
            print("| page, in ms | first visit | its search done | later, median |")
            print("|---|--:|--:|--:|")
            with opened(browser, f"{url}/static/icon.svg") as visit:
                if key:
                    visit.page.request.post(f"{url}/login", form={"key": key}, max_redirects=0)
                for name, path in pages(steps).items():
                    visits = range(1 + given.repeats)
                    first, *later = (seconds_to_open(visit.page, url + path) for _ in visits)
                    usual = statistics.median(done for _, done in later)
                    cells = " | ".join(f"{1000 * seconds:,.0f}" for seconds in (*first, usual))
                    print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
