"""A Flash game that announces the result as the assistant, after the model's last turn."""

from freesolo.environments import EnvironmentMultiTurn, EnvironmentStepResult, RewardResult
from samples import capitals

WARNS = {"role-order"}
TRAIN = capitals()


class Announcer(EnvironmentMultiTurn):
    def start_episode(self, example, prompt_text):
        return [{"role": "user", "content": example.input}]

    def max_episode_turns(self, example):
        return 1

    def step_episode(self, example, messages, assistant_response):
        return EnvironmentStepResult(
            done=True, messages=({"role": "assistant", "content": "Over."},)
        )

    def score_episode(self, example, episode):
        return RewardResult(score=float(episode.response_text == example.output))


def load_environment(**params):
    return Announcer()
