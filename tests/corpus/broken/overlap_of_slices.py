"""The two files were cut from one list, and share five rows."""

from samples import sums

WARNS = {"overlap"}
TRAIN = sums(100)[:80]
DEV = sums(100)[75:]
