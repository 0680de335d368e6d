import random
from pathlib import Path

import pytest

from burnish.statistics import paired_interval, t_quantile
from burnish.training.verdict import Outcome, judge


@pytest.mark.parametrize(
    ("freedom", "tabled"),
    [(1, 12.706), (4, 2.776), (5, 2.571), (10, 2.228), (30, 2.042), (10**6, 1.96)],
)
def test_t_quantiles_match_the_tables(freedom, tabled):
    assert t_quantile(freedom) == pytest.approx(tabled, abs=1e-3)


def test_the_interval_of_students_sleep_data():
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    assert paired_interval(before, after) == pytest.approx((0.7001, 2.4599), abs=1e-4)


@pytest.mark.parametrize(
    ("count", "gain", "loss"), [(10, 0.3, 0.1), (40, 0.03, 0.0), (200, 0.8, 0.02)]
)
def test_right_or_wrong_intervals_cover_the_truth(count, gain, loss):
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        pairs = rng.choices([(0, 1), (1, 0), (1, 1)], [gain, loss, 1 - gain - loss], k=count)
        low, high = paired_interval(*zip(*pairs, strict=True))
        covered += low <= gain - loss <= high
    assert covered >= 935


def verdict(base, tuned, losses=(2.0, 1.0), gold="yes", default=False):
    def outcomes(scores, loss):
        fixed = {"task": "t", "prompt": "p", "gold": gold, "reply": "", "truncated": False}
        return [Outcome(score=score, loss=loss, error=None, **fixed) for score in scores]

    sides = outcomes(base, losses[0]), outcomes(tuned, losses[1])
    details = {"name": "run", "steps": 1, "adapter": Path(), "warnings": []}
    return judge(*sides, reward_is_a_default=default, **details, adapter_step=1)


@pytest.mark.parametrize(
    ("base", "tuned", "expected"),
    [
        ([0] * 20, [1] * 20, "better"),
        ([1] * 20, [0] * 20, "worse"),
        ([0] * 2, [1] * 2, "unclear"),
        ([0] * 20, [0] * 20, "unclear"),
        ([0], [1], "unclear"),
        ([], [], "not measured"),
    ],
)
def test_a_change_counts_only_when_its_interval_excludes_zero(base, tuned, expected):
    assert verdict(base, tuned).verdict == expected


def test_only_tasks_scored_on_both_sides_count():
    found = verdict([1, None, 0, 0], [None, 0, 1, 0])
    assert (found.n, found.base.score, found.tuned.score, found.difference) == (2, 0, 0.5, 0.5)
    assert (found.base.unscored, found.tuned.unscored) == (1, 1)


def test_loss_leads_only_where_exact_match_means_nothing():
    essay, some = "a long answer in many free words", [1, 0, 0, 0]
    assert verdict([0] * 4, some, gold=essay, default=True).judged_by == "loss"
    assert verdict([0] * 4, [0] * 4, gold=essay, default=True).verdict == "better"
    assert verdict([0] * 4, [0] * 4, (1.0, 2.0), essay, default=True).verdict == "worse"
    assert verdict([0] * 4, some, default=True).judged_by == "score"
    assert verdict([0] * 4, [0] * 4, gold=essay).judged_by == "score"
    assert (
        verdict([0] * 4, some, gold="自由に書かれた長い答えの文章です", default=True).judged_by
        == "loss"
    )


@pytest.mark.parametrize("gold", ["417", '{"people": "four", "time": "8pm", "day": "Friday"}'])
def test_a_lower_loss_is_no_success_where_answers_can_be_checked_and_none_is_right(gold):
    assert verdict([0] * 40, [0] * 40, gold=gold, default=True).verdict == "unclear"


def test_loss_neither_overrules_a_fall_in_score_nor_counts_when_it_barely_moved():
    essay = "a long answer in many free words"
    assert verdict([1] * 40, [0] * 40, gold=essay, default=True).verdict == "worse"
    assert verdict([0] * 40, [0] * 40, (2.0, 1.9999), essay, default=True).verdict == "unclear"


def test_the_verdict_does_not_depend_on_how_right_and_wrong_are_coded():
    low, high = paired_interval([0, 0], [1, 1])
    assert paired_interval([-1, -1], [1, 1]) == pytest.approx((2 * low, 2 * high))
    assert low < 0
