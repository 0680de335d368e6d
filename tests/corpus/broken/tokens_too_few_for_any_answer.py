"""No right answer fits in max_completion_tokens."""

from samples import bookings

FAILS = {"token-limit"}
TRAIN = bookings()
PARAMS = {"reward": "json"}
TRAIN_CONFIG = "max_completion_tokens = 16"
