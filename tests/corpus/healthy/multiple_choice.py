"""The gold letter is in every prompt, and so is the word "Answer:"."""

from samples import capitals

PARAMS = {"reward": "choice"}


def question(place, row):
    cities = ["Bern", "Quito", "Riga"]
    cities.insert(place % 4, row["output"])
    options = "\n".join(f"{letter}) {city}" for letter, city in zip("ABCD", cities, strict=True))
    return {"input": f"{row['input']}\n{options}\nAnswer:", "output": "ABCD"[place % 4]}


TRAIN = [question(place, row) for place, row in enumerate(capitals())]
