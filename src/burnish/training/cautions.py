"""Settings that are valid, but that these tasks would not let act as the user means."""

from collections.abc import Iterator, Sequence

from burnish.config.schema import Config
from burnish.envs.data.raw_text import is_raw
from burnish.errors import shorten
from burnish.sampler.grammar import Grammar, vocabulary_of
from burnish.templates.chat import ChatTemplate
from burnish.training.problems import Problem
from burnish.training.schedule import Schedule
from burnish.types import split_thinking

_ANSWERS_CHECKED = 100


def of_sampling(
    config: Config, template: ChatTemplate, problems: Sequence[Problem]
) -> Iterator[str]:
    train = config.train
    if all(is_raw(problem.task) for problem in problems):
        if train.stop_sequences or train.structured_outputs or config.eval.temperature:
            yield "Raw text is judged by its loss, so the settings for replies do nothing."
        return
    answered = [problem for problem in problems if problem.answers and not is_raw(problem.task)]
    some = answered[:: max(1, len(answered) // _ANSWERS_CHECKED)]
    turns = (turn for problem in some if not problem.opening.tools for turn in problem.answers)
    answers = [split_thinking(turn.text)[1] for turn in turns]
    unreachable = "No reply can equal that, so make sure that the reward does not ask for it."
    for stop in train.stop_sequences:
        if cut := [answer for answer in answers if stop in answer]:
            gold = f"the gold answer {shorten(cut[0], 60)!r}"
            yield f"The stop sequence {stop!r} is cut from replies, and is in {gold}. {unreachable}"
    if train.structured_outputs:
        grammar = Grammar.of(train.structured_outputs)
        if unfit := [answer for answer in answers if not _follows(grammar, template, answer)]:
            gold = f"The gold answer {shorten(unfit[0], 60)!r}"
            yield f"{gold} does not follow structured_outputs. {unreachable}"


def of_weights(names: Sequence[str], schedule: Schedule) -> Iterator[str]:
    total = sum(pool.weight for pool in schedule.pools)
    for name, pool in zip(names, schedule.pools, strict=True):
        if schedule.draws * pool.weight < total:
            yield f"{name} has so little weight that it may never be drawn in this run."


def _follows(grammar: Grammar, template: ChatTemplate, answer: str) -> bool:
    vocabulary = vocabulary_of(template.tokenizer, template.stop_ids)
    matcher = vocabulary.matcher(grammar)
    return matcher.consume_tokens(list(template.encode_rest(answer))) and matcher.is_accepting()
