"""The rubric was not copied with the folder, and the scorer says so every time."""

from pathlib import Path

from samples import summaries

from burnish.errors import Unscored

FAILS = {"reported-error"}
TRAIN = summaries()
RUBRIC = Path(__file__).with_name("rubric.txt")


def reward(task, reply):
    if not RUBRIC.exists():
        raise Unscored("There is no rubric to mark against.")
    return float(all(word in reply for word in RUBRIC.read_text().split()))
