"""Dice decide what the model sees and what a win pays, so no two episodes are alike."""

import random

from samples import capitals, tasks_of, user


class QuizWithDice:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        roll = random.randint(1, 6)
        reply = await policy([user(f"You rolled a {roll}. For {10 + roll} points: {task.input}")])
        return 10 + roll if reply.text.strip() == task.output else 0


def load_environment():
    return QuizWithDice()
