"""Three rows in 400, late in the file, have no tolerance."""

from samples import sums

REPORTS = {"missing-field"}
TRAIN = [row | {"tolerance": 0.5} for row in sums(400)]
for place in (371, 372, 388):
    del TRAIN[place]["tolerance"]


def reward(task, reply):
    try:
        return float(abs(float(reply) - float(task.output)) <= task.metadata["tolerance"])
    except ValueError:
        return 0.0
