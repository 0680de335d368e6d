"""Every prompt holds its answer, among the other labels. Many tasks share an answer."""

from samples import reviews

TRAIN = reviews()
PARAMS = {"reward": "choice"}
