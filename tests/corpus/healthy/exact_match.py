"""The plainest environment: rows, and the default reward."""

from samples import capitals

TRAIN = capitals()
