"""Three corrected rows were appended, and the old ones left in."""

from samples import reviews

WARNS = {"conflicting-duplicates"}
TRAIN = reviews() + [row | {"output": "negative"} for row in reviews()[20:23]]
PARAMS = {"reward": "choice"}
