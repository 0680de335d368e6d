"""Every value of the answer is in the prompt, and the answers fit the config's limits."""

from samples import bookings

TRAIN = bookings()
PARAMS = {"reward": "json"}
TRAIN_CONFIG = "max_completion_tokens = 64"
