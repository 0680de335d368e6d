"""Episodes of several turns: caps, per-turn rewards, thinking, prefill and gold transcripts."""

import asyncio
import json
import re

import pytest
from test_templates import NEVER_THINKING, OPENS_THINKING
from test_tools import USER, Saying, published
from test_train import train
from tiny import CHATML, make_tokenizer

import burnish
from burnish import Reward, Task
from burnish.algorithms.grpo import Grpo
from burnish.envs.host import LocalHost
from burnish.sampler.engine import LocalSampler
from burnish.templates.chat import ChatTemplate
from burnish.training.rollouts import Player, play
from burnish.types import Rollout, Sample, Sampling, Turn


class Chatter:
    """Asks `turns` times, whatever the replies are."""

    def __init__(self, turns, per_turn=None):
        self.turns, self.per_turn, self.replies = turns, per_turn, []

    async def run(self, task, policy):
        messages = []
        for _ in range(self.turns):
            messages.append({"role": "user", "content": "go"})
            self.replies.append(await policy(messages))
            messages.append(self.replies[-1].message)
        return Reward(0.5, per_turn=self.per_turn)


def rollout_of(environment, player):
    return asyncio.run(play(LocalHost(environment), player, [Task("1", "go")], 1, 0))[0][0]


@pytest.fixture
def player(tiny):
    def make(context=512, **limits):
        sampler = LocalSampler(tiny.model, tiny.compute())
        return Player(sampler, tiny.template, context, Sampling(1.0, 5), **limits)

    return make


@pytest.mark.parametrize(
    ("limits", "lengths", "cap"),
    [
        ({"max_turns": 2}, [5, 5], "max_turns"),
        ({"max_episode_tokens": 12}, [5, 5, 2], "max_episode_tokens"),
        ({"context": 54}, [5, 4], "context"),
    ],
)
def test_past_a_cap_replies_are_empty_and_the_episode_is_still_scored(player, limits, lengths, cap):
    chatter = Chatter(4, per_turn=[1, 2, 3, 4])
    rollout = rollout_of(chatter, player(per_turn=True, **limits))
    assert [len(turn.sample.tokens) for turn in rollout.turns] == lengths
    assert cap in rollout.cap
    assert (chatter.replies[-1].text, chatter.replies[-1].finish_reason) == ("", "length")
    assert rollout.reward == Reward(0.5, per_turn=[1, 2, 3, 4][: len(lengths)])


def test_an_episode_that_never_stops_asking_is_unscored(player):
    rollout = rollout_of(Chatter(10**9), player(max_turns=2))
    assert (rollout.reward, len(rollout.turns)) == (None, 2)
    assert "train.max_turns = 2" in rollout.error


@pytest.mark.parametrize(
    ("given", "per_turn", "expected"),
    [([1, 0], True, [1, 0]), (None, True, [0.5, 0.5]), ([1], False, None)],
)
def test_per_turn_rewards_count_only_when_asked_for(player, given, per_turn, expected):
    assert rollout_of(Chatter(2, given), player(per_turn=per_turn)).reward.per_turn == expected


@pytest.mark.parametrize(("given", "error"), [([1], "1 reward(s), for 2"), ([1, "nan"], "number")])
def test_unusable_per_turn_rewards_leave_the_episode_unscored(player, given, error):
    assert error in rollout_of(Chatter(2, given), player(per_turn=True)).error


def scored(*per_turn):
    turns = tuple(Turn((5,), Sample((6,))) for _ in per_turn)
    return Rollout(Task("1", "go"), turns, Reward(1.0, per_turn=per_turn))


def test_a_turn_is_compared_with_the_same_turn_of_the_episodes_that_have_it():
    group = [scored(1, 0, 5), scored(0, 1), scored(0.5)]
    advantages = [example.advantage for example in Grpo().examples([group])]
    assert advantages == [(0.5, -0.5, 0), (-0.5, 0.5)]
    assert not Grpo().is_flat(group)
    assert Grpo().is_flat([scored(0.35, 1), scored(0.35, 1, 7)])


TWO_TURNS = """
from burnish import Reward, Task

class TwoTurns:
    def tasks(self, split):
        return [Task(str(n), f"{split} {n}") for n in range(8)]

    async def run(self, task, policy):
        first = await policy(asked := [{"role": "user", "content": task.input}])
        second = await policy([*asked, first.message, {"role": "user", "content": "LOUDER"}])
        low = sum(map(str.islower, first.text[:6])) / 6
        high = sum(map(str.isupper, second.text[:6])) / 6
        return Reward(1.0, {"low": low, "high": high}, [low, high])

def load_environment():
    return TwoTurns()
"""


def test_per_turn_credit_teaches_each_turn_its_own_thing_under_a_flat_total(project):
    project.write("data/environment.py", TWO_TURNS)
    project.configure(
        "grpo", "max_steps = 50\nlearning_rate = 0.01", rest="[eval]\nmax_examples = 0"
    )
    with pytest.raises(burnish.RunError, match="never varied"):
        burnish.train(project.config, quiet=True)
    assert 'credit_assignment = "per_turn"' in (project.run / "log.txt").read_text()
    per_turn = {"train.credit_assignment": "per_turn", "compute.dtype": "float32"}
    burnish.train(project.config, overrides=per_turn, quiet=True)
    first, *_, last = project.lines()
    assert all(last["metrics"][name] > first["metrics"][name] + 0.2 for name in ("low", "high"))
    assert (first["turns"], first["flat_groups"]) == (2, 0)
    assert max(line["logprob_mismatch"] for line in project.lines()) < 1e-4
    record = project.lines("rollouts/step-1.jsonl")[0]
    assert [message["role"] for message in record["messages"]] == ["user", "assistant"] * 2
    one, two = record["turns"]
    assert (one["kept"], two["kept"]) == (0, len(one["prompt"] + one["tokens"]))


@pytest.mark.parametrize("key", ["max_turns", "max_episode_tokens"])
def test_the_caps_act_in_a_run_and_are_reported(project, key):
    project.write("data/environment.py", TWO_TURNS.replace("Reward(1.0", "Reward(low"))
    project.configure("grpo", f"max_steps = 2\n{key} = 1")
    assert train(project).tuned.truncated == 8
    assert project.lines()[0]["turns"] == 1
    assert f"cut short by train.{key} = 1" in (project.run / "log.txt").read_text()


@pytest.mark.parametrize(
    ("tokenizer", "thinking", "ending"),
    [
        (lambda: published("qwen3"), None, "assistant\n"),
        (lambda: published("qwen3"), True, "assistant\n"),
        (lambda: published("qwen3"), False, "assistant\n<think>\n\n</think>\n\n"),
        (lambda: make_tokenizer(CHATML), True, "assistant\n<think>\n"),
        (lambda: make_tokenizer(CHATML), False, "assistant\n"),
        (lambda: make_tokenizer(OPENS_THINKING), True, "assistant\n<think>\n"),
        (lambda: make_tokenizer(OPENS_THINKING), False, "assistant\n<think>\n\n</think>\n\n"),
    ],
)
def test_thinking_acts_on_any_template(tokenizer, thinking, ending):
    template = ChatTemplate(tokenizer(), thinking=thinking)
    assert template.prompt(USER).text.endswith(ending)
    turn = template.gold_turn(USER, {"role": "assistant", "content": "<think>why</think>yes"})
    reply = template.read(template.prompt(USER), turn.sample).reply
    assert (reply.thinking, reply.text) == (None if thinking is False else "why", "yes")


def test_with_thinking_the_scorer_and_the_chat_see_the_answer_apart(project):
    rows = [{"input": f"Is {n} small?", "output": "<think>ab</think>yes"} for n in range(24)]
    project.rows("train", rows)
    project.reward("float(reply == 'yes')")
    project.configure(train="max_steps = 60\nlearning_rate = 0.01")
    verdict = train(project, thinking=True, train__max_completion_tokens=16)
    assert verdict.tuned.score == 1
    reply = burnish.chat("job").send("Is 3 small?")
    assert (reply.thinking, reply.text) == ("ab", "yes")


@pytest.mark.parametrize("appended", ["in place of the prefill", "after the prefill"])
def test_a_prefill_is_continued_and_is_not_trained(appended):
    tokenizer, replies = published("smollm2"), []

    class Prefills:
        async def run(self, task, policy):
            begun = [*USER, {"role": "assistant", "content": '{"a'}]
            replies.append(await policy(begun))
            kept = begun if appended == "after the prefill" else USER
            await policy([*kept, replies[0].message, *USER])
            return 1

    template = ChatTemplate(tokenizer)
    player = Player(Saying(tokenizer, 'b": 1}', "ok"), template, 1000, Sampling())
    first, second = rollout_of(Prefills(), player).turns
    assert template.decode(first.prompt).endswith('assistant\n{"a')
    assert (replies[0].text, replies[0].message["content"]) == ('b": 1}', '{"ab": 1}')
    assert second.prompt[: len(first.ids)] == first.ids


@pytest.mark.parametrize(
    ("source", "said", "passed_on", "kept"),
    [
        (CHATML.replace("m.content", "m.content | trim"), "yes \n", "yes \n", True),
        (CHATML, "yes \n", "yes", False),
        (NEVER_THINKING, "<think>a</think>yes", "<think>a</think>yes", False),
        (CHATML.replace("m.content", "m.content[:99 if loop.last else 2]"), "yes", "yes", False),
    ],
)
def test_ids_are_kept_where_a_template_respells_and_not_where_anyone_rewrites(
    source, said, passed_on, kept
):
    tokenizer = make_tokenizer(source)
    template, prompt = ChatTemplate(tokenizer), ChatTemplate(tokenizer).prompt(USER)
    pieces = [tokenizer.encode(character, add_special_tokens=False)[0] for character in said]
    first = template.read(prompt, Sample((*pieces, tokenizer.eos_token_id)))
    chat = [*USER, {"role": "assistant", "content": passed_on}, *USER]
    following, fresh = template.prompt(chat, history=[first]).ids, template.prompt(chat).ids
    assert (following[len(prompt.ids) :][: len(pieces)] == tuple(pieces)) == kept
    assert (following == fresh) != kept


def trained_spans(project):
    preview = burnish.train(project.config, dry_run=True, skip_check=True, quiet=True)
    spans = [span for sequence in preview.example for span in sequence]
    return [span.text for span in spans if span.trained], "".join(span.text for span in spans)


CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"n": 2}}]}
WRITTEN_CALL = '<tool_call>{"name": "f", "arguments": {"n": 2}}</tool_call><|end|>'
FOUR = {"role": "assistant", "content": "4"}
SQUARES = """
from pathlib import Path
import burnish

def f(n: int): return n * n

class Squares:
    def tasks(self, split): return burnish.read_tasks(Path(__file__).parent, split)
    async def run(self, task, policy):
        shots = [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "1"}]
        await burnish.use_tools(policy, [*shots, {"role": "user", "content": task.input}], [f])
        Path("scored").touch()
        return 0

def load_environment(): return Squares()
"""


@pytest.mark.parametrize(
    ("gold", "result"),
    [([CALL, FOUR], "4"), ([CALL, {"role": "tool", "content": "four"}, FOUR], "four")],
    ids=["replayed", "recorded"],
)
def test_sft_trains_a_gold_transcripts_replies_and_calls_and_nothing_else(project, gold, result):
    project.write("data/environment.py", SQUARES)
    project.rows("train", [{"input": "2?", "output": gold}])
    project.rows("dev", [{"input": "Two?", "output": gold}])
    trained, whole = trained_spans(project)
    assert trained == [WRITTEN_CALL, "4<|end|>"]
    assert f"<tool_response>{result}</tool_response>" in whole
    assert not (project.folder / "scored").exists()


def test_sft_trains_a_chat_rows_calls_but_not_a_reply_of_weight_zero(project):
    skipped = [*USER, {"role": "assistant", "content": "no", "weight": 0}]
    chat = [*skipped, *USER, CALL, {"role": "tool", "content": "4"}, FOUR]
    project.rows("train", [{"messages": chat, "tools": [{"name": "f", "parameters": {}}]}])
    trained, whole = trained_spans(project)
    assert trained == [WRITTEN_CALL, "4<|end|>"]
    assert json.dumps({"name": "f", "parameters": {}}) in whole


def test_sft_on_a_prefill_row_trains_only_what_follows(project):
    begun = [*USER, {"role": "assistant", "content": "It is"}]
    project.rows("train", [{"input": begun, "output": " four"}])
    trained, whole = trained_spans(project)
    assert trained == [" four<|end|>"]
    assert re.search(r"assistant\nIt is four<\|end\|>$", whole)


def test_a_replys_text_and_its_call_stored_apart_are_trained_as_one(project):
    chat = [
        *USER,
        {"role": "assistant", "content": "Hm."},
        CALL,
        {"role": "tool", "content": "4"},
        FOUR,
    ]
    project.rows("train", [{"messages": chat}])
    assert trained_spans(project)[0] == [f"Hm.\n{WRITTEN_CALL}", "4<|end|>"]


def test_a_gold_transcript_that_repeats_its_input_is_trained_once(project):
    asked = [*USER, {"role": "assistant", "content": "one"}, *USER]
    project.rows("train", [{"input": asked, "output": [*asked, FOUR]}])
    assert trained_spans(project)[0] == ["one<|end|>", "4<|end|>"]


def test_a_gold_call_that_is_written_out_is_replayed_as_a_call(project):
    project.write("data/environment.py", SQUARES)
    gold = [{"role": "assistant", "content": WRITTEN_CALL.removesuffix("<|end|>")}, FOUR]
    project.rows("train", [{"input": "2?", "output": gold}])
    project.rows("dev", [{"input": "Two?", "output": gold}])
    assert trained_spans(project)[0] == [WRITTEN_CALL, "4<|end|>"]


@pytest.mark.parametrize(
    ("prefill", "whole"),
    [
        ("<think>\n", "<think>\nwhy</think>yes"),
        ("<think>wh", "<think>why</think>yes"),
        ("ye", "yes"),
    ],
)
def test_gold_with_reasoning_goes_on_from_any_prefill(prefill, whole):
    template, gold = ChatTemplate(make_tokenizer()), "<think>why</think>yes"
    begun = [*USER, {"role": "assistant", "content": prefill}]
    turn = template.gold_turn(begun, {"role": "assistant", "content": gold})
    assert template.decode(turn.ids).endswith(f"assistant\n{whole}<|end|>")


@pytest.mark.parametrize(
    ("thinking", "gold", "written"),
    [(False, "<think>a</think>b", "b"), (True, "b", "</think>\n\nb")],
)
def test_later_gold_turns_see_earlier_ones_as_they_were_trained(project, thinking, gold, written):
    transcript = [{"role": "assistant", "content": gold}] * 2
    project.write("data/environment.py", TWO_TURNS.replace('{n}")', f'{{n}}", {transcript})'))
    options = {"overrides": {"thinking": thinking}, "dry_run": True, "quiet": True}
    (sequence,) = burnish.train(project.config, **options).example
    assert [span.text for span in sequence if span.trained] == [f"{written}<|end|>"] * 2


def test_a_prefill_that_forces_a_call_is_one_turn_with_it():
    tokenizer = published("qwen2_5")

    def f(): ...

    class Forces:
        async def run(self, task, policy):
            begun = [*USER, {"role": "assistant", "content": "<tool_call>\n"}]
            return len((await burnish.use_tools(policy, begun, [f])).calls)

    sampler = Saying(tokenizer, '{"name": "f"}</tool_call>', "ok")
    rollout = rollout_of(Forces(), Player(sampler, ChatTemplate(tokenizer), 9999, Sampling()))
    first, second = rollout.turns
    assert (rollout.reward.score, second.prompt[: len(first.ids)]) == (1, first.ids)


def test_questions_asked_at_once_share_the_episodes_tokens(player):
    class Votes:
        async def run(self, task, policy):
            return len(await asyncio.gather(*(policy(USER) for _ in range(8))))

    rollout = rollout_of(Votes(), player(max_episode_tokens=12))
    assert [len(turn.sample.tokens) for turn in rollout.turns] == [5, 5, 2]


def test_a_task_that_fails_before_its_first_question_costs_only_its_own_episodes(project):
    failing = TWO_TURNS.replace("        first =", "        assert task.id != '3'\n        first =")
    project.write("data/environment.py", failing.replace("Reward(1.0", "Reward(low"))
    project.configure("grpo", "max_steps = 1\nprompts_per_step = 8\ngroup_size = 2")
    verdict = train(project)
    assert (verdict.n, project.lines()[0]["unscored"]) == (7, 2)
    assert "The first is task 3: AssertionError" in verdict.warnings[0]
    assert "Task 3:\nTraceback" in (project.run / "log.txt").read_text()
