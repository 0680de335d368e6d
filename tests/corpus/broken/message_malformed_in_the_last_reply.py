"""A Flash game's closing message, which no turn follows, has "text" for "content"."""

from freesolo.environments import EnvironmentMultiTurn, EnvironmentStepResult, RewardResult
from samples import capitals, user

REPORTS = {"malformed-message"}
TRAIN = capitals()


class SecondTry(EnvironmentMultiTurn):
    def start_episode(self, example, prompt_text):
        return [user(example.input)]

    def max_episode_turns(self, example):
        return 2

    def step_episode(self, example, messages, assistant_response):
        if assistant_response.strip() != example.output:
            return EnvironmentStepResult(done=False, messages=(user("No. Try again."),))
        closing = {"role": "user", "text": "Right!"}
        return EnvironmentStepResult(
            done=True, messages=(closing,), final_response_text=assistant_response
        )

    def score_episode(self, example, episode):
        return RewardResult(score=float(episode.response_text.strip() == example.output))


def load_environment():
    return SecondTry()
