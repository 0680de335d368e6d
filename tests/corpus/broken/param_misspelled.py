"""The system message is given as "sytem"."""

from samples import capitals

FAILS = {"unknown-param"}
TRAIN = capitals()
PARAMS = {"sytem": "Give only the city."}
