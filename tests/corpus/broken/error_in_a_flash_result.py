"""A Flash scorer catches its own bug, and reports it in the result's error."""

from freesolo.environments import EnvironmentSingleTurn, RewardResult
from samples import capitals, user

FAILS = {"reported-error"}
TRAIN = capitals()


class Capitals(EnvironmentSingleTurn):
    def build_prompt_messages(self, example, prompt_text):
        return [user(example.input)]

    def score_response(self, example, response_text):
        try:
            return RewardResult(score=float(response_text.trim() == example.output))
        except AttributeError as error:
            return RewardResult(score=0.0, error=str(error))


def load_environment():
    return Capitals()
