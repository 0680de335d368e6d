"""Some rows are repeated to weigh more, with the same answers."""

from samples import sums

TRAIN = sums() + sums()[:10]
PARAMS = {"reward": "number"}
