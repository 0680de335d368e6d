"""The gold is a binary search, so episodes differ in length and wrong play uses every turn."""

import random
import re

from samples import assistant, tasks_of, user


def search(secret, low=1, high=31):
    guess = (low + high) // 2
    if guess == secret:
        return [assistant(str(guess))]
    low, high = (guess + 1, high) if guess < secret else (low, guess - 1)
    return [assistant(str(guess)), *search(secret, low, high)]


class Guess:
    def tasks(self, split):
        rows = [
            {
                "input": f"Round {place}: guess my number, from 1 to 31.",
                "output": search(secret),
                "metadata": {"secret": secret},
            }
            for place, secret in enumerate(random.Random(0).sample(range(1, 32), 31), start=101)
        ]
        return tasks_of(rows, split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        for _ in range(5):
            reply = await policy(messages)
            if not re.fullmatch(r"\d{1,2}", reply.text.strip()):
                hint = "Give only a number."
            elif int(reply.text) == task.metadata["secret"]:
                return 1.0
            else:
                hint = "Higher." if int(reply.text) < task.metadata["secret"] else "Lower."
            messages += [reply.message, user(hint)]
        return 0.0


def load_environment():
    return Guess()
