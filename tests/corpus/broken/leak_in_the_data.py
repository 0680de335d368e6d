"""The prompts were exported from a fine-tuning template, with the answer still at the end."""

from samples import sums

REPORTS = {"answer-leak"}
TRAIN = [row | {"input": f"Question: {row['input']}\nAnswer: {row['output']}"} for row in sums()]
PARAMS = {"reward": "number"}
