"""One row, late in the file, has only spaces for its input."""

from samples import sums

REPORTS = {"empty-prompt"}
TRAIN = sums(300)
TRAIN[281]["input"] = "  "
