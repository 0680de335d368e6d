"""The worked solution was joined to the question."""

FAILS = {"answer-leak"}
TRAIN = [
    {"input": f"Double {n}.\n#### {2 * n}\nGive the number only.", "output": str(2 * n)}
    for n in range(50)
]
