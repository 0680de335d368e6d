"""Reward functions written for TRL, among them its own."""

import json
import textwrap

import pytest
from playing import Played

import burnish
from burnish import Reward
from burnish.errors import InputError, Unscored

CHAT = [{"role": "user", "content": "What is 1/2 + 1/4?"}]
MATHS = {"prompt": CHAT, "solution": r"$\frac{3}{4}$"}
RECORDING = """
def record(**given):
    raise LookupError(given)
reward_funcs = [record]
"""


@pytest.fixture
def trl(tmp_path):
    def load(code, *rows, **params):
        lines = "".join(json.dumps(row) + "\n" for row in rows or [{"prompt": "Hi", "answer": "a"}])
        for split in ("train", "dev"):
            (tmp_path / f"{split}.jsonl").write_text(lines)
        (tmp_path / "environment.py").write_text(textwrap.dedent(code))
        return Played(tmp_path, **params)

    return load


def given(played, reply, **options):
    with pytest.raises(LookupError) as caught:
        played.play(reply, **options)
    return caught.value.args[0]


def test_trls_own_functions_are_weighted_and_logged_by_name(trl):
    code = """
        from trl import rewards
        reward_funcs = [
            rewards.reasoning_accuracy_reward,
            rewards.think_format_reward,
            rewards.get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4),
            rewards.get_repetition_penalty_reward(ngram_size=1),
        ]
        reward_weights = [1.0, 0.5, 2.0, 1]
    """
    played = trl(code, MATHS)
    reward = played.play(r"<think>Add.</think> \boxed{0.75}", ids=[1, 2, 3, 4, 5, 6, 1, 2])
    assert reward.metrics == {
        "reasoning_accuracy_reward": 1.0,
        "think_format_reward": 1.0,
        "soft_overlong_punishment_reward": -0.5,
        "repetition_penalty_reward": -0.25,
    }
    assert reward.score == 1 + 0.5 - 1 - 0.25 and not played.contents.warnings
    assert played.play(r"\boxed{0.75}", ids=[1]).score == 0


def test_one_function_called_reward_and_its_column_named_as_the_gold(trl):
    code = "from trl.rewards import accuracy_reward as reward"
    played = trl(code, MATHS, MATHS | {"solution": ""}, output="solution")
    assert played.train[0].output == MATHS["solution"]
    assert [played.play(rf"\boxed{{{answer}}}").score for answer in ("3/4", "1")] == [1, 0]
    with pytest.raises(Unscored, match="Every reward function gave None"):
        played.play(r"\boxed{1}", task=played.train[1])


def test_columns_keep_the_names_and_values_of_the_file(trl):
    rows = [
        {"id": 7, "prompt": "Q: Hi", "question": "Hi", "answer": 4, "metadata": {"a": 1}},
        {"prompt": "Q: Ho", "completion": "5", "Level": "hard"},
    ]
    arguments = given(trl(RECORDING, *rows), "<think>hm</think>4", ids=[9, 8])
    assert arguments.pop("trainer_state").global_step == 0
    assert callable(arguments.pop("log_metric")) and callable(arguments.pop("log_extra"))
    assert arguments == {
        "prompts": ["Q: Hi"],
        "completions": ["<think>hm</think>4"],
        "completion_ids": [[9, 8]],
        "id": [7],
        "question": ["Hi"],
        "answer": [4],
        "metadata": [{"a": 1}],
        "Level": [None],
    }


@pytest.mark.parametrize(
    "row", [{"prompt": CHAT}, {"messages": [*CHAT, {"role": "assistant", "content": "3/4"}]}]
)
def test_chat_data_gives_messages(trl, row):
    arguments = given(trl(RECORDING, row), "<think>hm</think>4")
    assert arguments["prompts"] == [CHAT]
    assert arguments["completions"] == [[{"role": "assistant", "content": "<think>hm</think>4"}]]


def test_a_table_with_other_column_names(tmp_path):
    (tmp_path / "train.csv").write_text("problem,solution\nBond?,007\n")
    (tmp_path / "environment.py").write_text(
        "def reward(completions, solution): return [float(completions == solution)]"
    )
    assert Played(tmp_path, input="problem").play("007").score == 1


def test_none_and_nan_mean_that_a_function_does_not_apply(trl):
    played = trl("""
        from functools import partial
        def fixed(value, **kwargs): return [value]
        reward_funcs = [partial(fixed, value) for value in (None, 2.0, float("nan"), 3)]
    """)
    assert played.play("a") == Reward(5.0, {"fixed_2": 2.0, "fixed_4": 3.0})


def test_async_functions_run_together_and_plain_ones_may_start_a_loop(trl):
    played = trl("""
        import asyncio
        import numpy
        ready = asyncio.Event()
        async def waits(completions, **kwargs):
            await asyncio.wait_for(ready.wait(), 30)
            return [1.0]
        class Wakes:
            async def __call__(self, completions, log_metric, log_extra, **kwargs):
                ready.set()
                log_metric("woken", 1)
                log_extra("lengths", [len(one) for one in completions])
                log_extra("texts", completions)
                return [2.0]
        def loops(prompts, completions, **kwargs):
            return numpy.array([asyncio.run(asyncio.sleep(0, 4.0))])
        reward_funcs = [waits, Wakes(), loops]
    """)
    metrics = {"waits": 1, "Wakes": 2, "loops": 4, "woken": 1, "lengths": 3}
    assert played.play("abc") == Reward(7.0, metrics)


def test_a_schedule_is_warned_of(trl):
    played = trl("def reward(completions, trainer_state, **_): return [trainer_state.global_step]")
    assert "stays at step 0" in played.contents.warnings[0]


def test_a_function_for_chat_data_is_told_why_it_got_text(trl):
    played = trl("from trl.rewards import think_format_reward as reward")
    with pytest.raises(TypeError, match="messages only where the prompts are"):
        played.play("a")


@pytest.mark.parametrize("result", ["1.0", "[]", "[1.0, 2.0]", "['1']", "None"])
def test_a_result_of_the_wrong_shape(trl, result):
    with pytest.raises(Unscored, match=r"reward\(\) gave"):
        trl(f"def reward(completions, **kwargs): return {result}").play("a")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("reward_funcs = []", "not a function"),
        ("reward_funcs = ['owner/reward-model']", "not a function"),
        ("reward_funcs = [lambda **_: [1]]; reward_weights = [1, 2]", "for 1 reward function"),
        ("reward_funcs = [lambda **_: [1]]; reward_weights = ['1']", "one number for each"),
        ("def reward(completions, answers, **kwargs): ...", "Did you mean 'answer'"),
    ],
)
def test_bad_declarations(trl, code, cause):
    with pytest.raises(InputError, match=cause):
        trl(code)


def test_training_gives_the_functions_the_sampled_ids(project):
    project.write(
        "data/environment.py",
        "from trl.rewards import get_soft_overlong_punishment\n"
        "from difflib import SequenceMatcher\n"
        "def likeness(completions, output, **kwargs):\n"
        "    return [SequenceMatcher(None, *pair).ratio() for pair in zip(completions, output)]\n"
        "def tokens(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]\n"
        "reward_funcs = [likeness, tokens, get_soft_overlong_punishment(8, 4)]\n"
        "reward_weights = [2, 0, 1]\n",
    )
    project.configure("grpo", "max_steps = 2\nmin_completion_tokens = 6")
    burnish.train(project.config, quiet=True)
    for step in project.lines():
        metrics = step["metrics"]
        assert (metrics["tokens"], metrics["soft_overlong_punishment_reward"]) == (6, -0.5)
        assert step["reward"] == pytest.approx(2 * metrics["likeness"] - 0.5)
        assert step["grad_norm"] > 0
