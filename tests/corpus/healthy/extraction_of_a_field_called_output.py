"""The answer follows "output=" in the prompt, because that is the field to extract."""

TRAIN = [
    {"input": f"What is the output in this log?\nms=5 output={n} ok", "output": str(n)}
    for n in range(10, 60)
]
