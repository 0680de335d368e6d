import asyncio
import importlib.util
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from burnish import Reward, Task, math_answer, weighted
from burnish.envs.rewards import maths
from burnish.errors import InputError, Unscored

TASK = Task("1", "What is 6 times 7?", "42")


def scored(reward, reply="42"):
    return asyncio.run(reward(TASK, reply))


def test_parts_are_weighted_in_the_sum_and_logged_without_their_weights():
    async def style(task, reply):
        return Reward(0.5, {"words": 3})

    reward = weighted(
        right=(2, "math"),
        exact=(1, "exact"),
        long=(-0.25, lambda task, reply: len(reply) > 2),
        style=(0, style),
    )
    metrics = {"right": 1, "exact": 0, "long": 1, "style": 0.5, "style.words": 3}
    assert scored(reward, "It is 42.") == Reward(1.75, metrics)
    assert scored(weighted(all=(2, reward)), "It is 42.").metrics["all.style.words"] == 3


def test_parts_wait_together():
    barrier = asyncio.Barrier(2)

    async def meeting(task, reply):
        await asyncio.wait_for(barrier.wait(), 20)
        return 1

    assert scored(weighted(one=(1, meeting), two=(1, meeting))).score == 2


@pytest.mark.parametrize(
    "result", [None, float("nan"), float("inf"), "1", Reward(None), Reward(1, per_turn=[1])]
)
def test_a_part_without_a_score_leaves_the_episode_unscored(result):
    with pytest.raises(Unscored, match="The part 'odd'"):
        scored(weighted(right=(1, "exact"), odd=(1, lambda task, reply: result)))


def test_a_part_that_raises_keeps_its_error_and_ends_the_others():
    async def episode():
        cancelled = asyncio.Event()

        async def slow(task, reply):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        reward = weighted(slow=(1, slow), broken=(1, lambda task, reply: task.metadata["absent"]))
        with pytest.raises(KeyError, match="absent"):
            await reward(TASK, "42")
        await asyncio.wait_for(cancelled.wait(), 20)

    asyncio.run(episode())


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({}, "no parts"),
        ({"a": math_answer}, "no finite weight"),
        ({"a": ("exact", 1)}, "no finite weight"),
        ({"a": (float("nan"), "exact")}, "no finite weight"),
        ({"a": (1, "exactt")}, "Did you mean 'exact'"),
        ({"a": (1, "choice")}, "not a stock reward that can be a part"),
        ({"a": (1, lambda reply: 1)}, r"not a function of \(task, reply\)"),
        ({"a": (1, 1)}, r"not a function of \(task, reply\)"),
    ],
)
def test_bad_parts_are_refused_at_once(parts, cause):
    with pytest.raises(InputError, match=cause):
        weighted(**parts)


def is_right(gold, reply):
    return math_answer(Task("1", "?", gold), reply)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            r"\frac{1}{2}",
            ["0.5", "1/2", r"$\dfrac12$", r"\boxed{\frac{2}{4}}", r"So it is \(\frac{1}{2}\)."],
            ["2", "", r"\boxed{}", r"\boxed{\pm 1/2}", r"\boxed{1/2", r"\boxed{x}", "1/3 or 1/2"],
        ),
        (
            "6 * 7 = <<6*7=42>>42 in 2 days\n#### 42",
            ["42.0", "It is $42.", r"$6 \times 7 = 42$", r"\boxed{42 \text{ cats}} in 2 days"],
            ["2", "-42", "42.0001", "20 22", r"\boxed{20\,22}", r"\boxed{x>42}", r"\boxed{1/0}"],
        ),
        (
            "42",
            [
                "**Answer:** 42",
                "The answer is 42, I think.",
                r"#### 42 dollars",
                r"\boxed{42} it is",
            ],
            [r"\boxed{42} or 41", r"41 or \boxed{42}", "$42$ or 41", r"\boxed{42 \text{ or 41}}"],
        ),
        (r"2\sqrt{2}", [r"\sqrt{8}", "The answer is $2^{3/2}$", "2.828427"], ["2", "2.8"]),
        ("x^2+2x+1", ["(x+1)^2", "Thus $(1+x)^2$."], ["1", "(y+1)^2"]),
        ("1, 2", [r"\boxed{2, 1}", r"\boxed{1} and \boxed{2}", "$1$ or $2$"], ["2", "1, 2, 3"]),
        ("(1, 2)", [r"\boxed{(1,2)}"], ["(2,1)", "[1,2]"]),
        ("0.0000001", ["1e-7", "10^{-7}"], ["0", "0.0000002"]),
        ("1,000", ["1000", r"\boxed{1{,}000}", r"\boxed{1\,000}", "$1,000$"], ["0", "1"]),
        (r"2\frac{1}{2}", ["2.5", "2 1/2"], ["1"]),
        (r"\boxed{\text{Monday}}", [r"\boxed{Monday}"], [r"\boxed{Friday}"]),
    ],
)
def test_maths_answers_are_compared_by_value(gold, right, wrong):
    assert [reply for reply in right if not is_right(gold, reply)] == []
    assert [reply for reply in wrong if is_right(gold, reply)] == []


@pytest.mark.parametrize("joint", [" ", ", ", "\n", " or ", "; ", " and ", "\n- ", "? ", ". "])
@pytest.mark.parametrize("each", ["{}", "${}$", r"\boxed{{{}}}", "#### {}", "Answer: {}"])
@pytest.mark.parametrize("frame", ["{}", "The answer is {}.", r"\boxed{{{}}}"])
def test_listing_maths_answers_scores_nothing(joint, each, frame):
    for answers in itertools.permutations(["3", "14", "17"]):
        reply = frame.format(joint.join(map(each.format, answers)))
        assert not any(is_right(gold, reply) for gold in answers), reply


def test_a_comparison_that_takes_too_long_is_unscored(monkeypatch):
    assert is_right("42", "42.0")  # so that the time does not go on imports
    monkeypatch.setattr(maths, "TIMEOUT_SECONDS", 1)
    with pytest.raises(Unscored, match="took over 1 s"):
        is_right("42", r"\boxed{9^{9^{9^9}}}")


@pytest.mark.parametrize("gold", [None, "", "Nobody knows"])
def test_a_gold_output_without_an_answer_matches_nothing(gold):
    with pytest.raises(Unscored, match="no single answer"):
        is_right(gold, "")


def test_maths_in_a_thread_is_refused():
    with ThreadPoolExecutor() as threads, pytest.raises(InputError, match="in a thread"):
        threads.submit(is_right, "42", "42.0").result()


def test_without_math_verify_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"burnish\[math\]"):
        weighted(right=(1, "math"))
