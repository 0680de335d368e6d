"""One row, late in the file, has no output for the stock reward to match."""

from samples import sums

FAILS = {"bad-data", "missing-field"}
TRAIN = sums(300)
del TRAIN[288]["output"]
