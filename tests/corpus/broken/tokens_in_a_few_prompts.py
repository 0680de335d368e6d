"""Two prompts, late in the file, carry a pasted mail thread that overflows the context."""

from samples import sums

REPORTS = {"token-limit"}
TRAIN = sums(300)
for place in (270, 291):
    TRAIN[place]["input"] += "\n> Sent from my phone. Please excuse any typos." * 20
TRAIN_CONFIG = "max_completion_tokens = 8"
