"""The columns are "text" and "label", and no param says so."""

from samples import reviews

FAILS = {"bad-data"}
TRAIN = [{"text": row["input"], "label": row["output"]} for row in reviews()]
