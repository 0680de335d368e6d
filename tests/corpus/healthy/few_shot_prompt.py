"""The worked examples show every label after "Answer:", and so each task's own too."""

from samples import reviews

EXAMPLES = (
    "Review: I love it.\nAnswer: positive\n\n"
    "Review: It fell apart.\nAnswer: negative\n\n"
    "Review: It is grey.\nAnswer: neutral\n\n"
)
TRAIN = [
    row | {"input": f"{EXAMPLES}Review: {row['input'].splitlines()[-1]}\nAnswer:"}
    for row in reviews()
]
