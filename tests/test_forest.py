"""Seeded property tests of the forest, its packing, its attention and the prefix cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_close, example

from burnish.forest import Forest
from burnish.learner.learner import Learner
from burnish.learner.packing import inputs, pack
from burnish.model import attention
from burnish.sampler.prefix_cache import Owner, PrefixCache
from burnish.types import Sample, Sampling, Turn


def ids(least=0, most=9):
    """Few distinct tokens, so that prefixes are often shared."""
    return st.lists(st.integers(4, 6), min_size=least, max_size=most).map(tuple)


sequences = st.lists(ids(), min_size=1, max_size=8)
rollouts = st.lists(
    st.lists(st.tuples(ids(1), ids(1)), min_size=1, max_size=3), min_size=1, max_size=6
)


def prefixes(sequences):
    return {sequence[:n] for sequence in sequences for n in range(1, len(sequence) + 1)}


def prefix_of_each_node(forest, sequences):
    return {
        node: sequence[: depth + 1]
        for sequence, path in zip(sequences, forest.paths, strict=True)
        for depth, node in enumerate(path)
    }


@given(sequences)
def test_there_is_one_node_for_each_distinct_prefix(sequences):
    forest = Forest.of(sequences)
    assert len(forest) == len(prefixes(sequences))
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert tuple(forest.tokens[node] for node in path) == sequence
        assert [forest.positions[node] for node in path] == list(range(len(sequence)))


@given(sequences)
def test_ends_mark_exactly_the_descendants(sequences):
    forest = Forest.of(sequences)
    prefix = prefix_of_each_node(forest, sequences)
    for i in range(len(forest)):
        for j in range(len(forest)):
            assert (j <= i < forest.ends[j]) == (prefix[i][: len(prefix[j])] == prefix[j])


@given(st.lists(ids(1), min_size=1, max_size=8), st.none() | st.integers(1, 5), st.data())
def test_tiled_attention_equals_attention_along_each_path(sequences, window, data):
    forest = Forest.of(sequences)
    queries = sorted(data.draw(st.sets(st.integers(0, len(forest) - 1), min_size=1)))
    q, k, v = torch.randn(3, len(forest), 2, 4, generator=torch.Generator().manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "TILE_QUERIES", data.draw(st.integers(1, 9)))
        attend = attention.TiledAttention(forest, queries, window, q.device, q.dtype)
        mixed, _ = attend(q[queries], k, v)
    for row, node in enumerate(queries):
        path = next(path for path in forest.paths if node in path)
        seen = path[: path.index(node) + 1][-(window or 99) :]
        weights = (torch.einsum("hd,nhd->hn", q[node], k[seen]) / 2).softmax(-1)
        assert_close(mixed[row], torch.einsum("hn,nhd->hd", weights, v[seen]), 1e-5)


@given(rollouts, st.integers(1, 40))
def test_packing_keeps_every_rollout_whole_and_within_budget(rollouts, budget):
    examples = [example(*turns) for turns in rollouts]
    batches = pack(examples, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(examples)))
    for batch in batches:
        size = len(prefixes([sequence for index in batch for sequence in inputs(examples[index])]))
        first = len(prefixes(inputs(examples[batch[0]])))
        assert size <= max(budget, min(first + budget, 1.5 * first))
        last, *others = (prefixes(inputs(examples[index])) for index in reversed(batch))
        if others and 2 * len(last.difference(*others)) >= len(last):  # not mostly shared
            assert size <= budget
    if len(prefixes([sequence for one in examples for sequence in inputs(one)])) <= budget:
        assert len(batches) == 1


def test_the_budget_does_not_stretch_for_unrelated_rollouts():
    examples = [example(((4,) * 35, (9,))), example(((5,) * 10, (9,)))]
    assert pack(examples, 45) == [[0, 1]]
    assert pack(examples, 44) == [[0], [1]]


def test_replies_share_a_prompt_that_is_longer_than_the_budget():
    def batches(prompts, **options):
        turns = [
            Turn(p, Sample((n,) * 11), "", Sampling(1.0, 11)) for p in prompts for n in range(8)
        ]
        return list(map(len, pack(list(map(example, turns)), 40, **options)))

    assert batches([(8,) * 200, (9,) * 200]) == [5, 3, 5, 3]
    assert batches([(8,) * 200], shared=False) == [1] * 8


@settings(max_examples=30)
@given(rollouts, st.integers(1, 60))
def test_a_rollout_scores_the_same_whatever_it_is_packed_with(tiny, rollouts, budget):
    learner = Learner(tiny.model, tiny.adapter(), tiny.compute(budget))
    examples = [example(*turns) for turns in rollouts]
    for one, together in zip(examples, learner.logprobs(examples, learner.adapter), strict=True):
        alone = learner.logprobs([example(turn) for turn in one.rollout.turns][:1], learner.adapter)
        assert_close(together[: len(alone[0])], alone[0])
        assert_close(together, learner.logprobs([one], learner.adapter)[0])


@given(
    st.lists(st.tuples(st.sampled_from([None, 0, 1]), sequences), max_size=8), st.integers(1, 30)
)
def test_a_cached_slot_always_holds_its_own_prefix_and_adapter(rounds, capacity):
    cache, pool, largest = PrefixCache(capacity), {}, capacity
    for adapter, prompts in rounds:
        forest = Forest.of(prompts)
        prefix = prefix_of_each_node(forest, prompts)
        slots, fresh = cache.place(forest, [Owner(adapter)] * len(forest))
        pool |= {slots[node]: (adapter, prefix[node]) for node in fresh}
        assert all(pool[slots[node]] == (adapter, prefix[node]) for node in range(len(forest)))
        assert cache.place(forest, [Owner(adapter)] * len(forest)) == (slots, [])
        largest = max(largest, len(forest))
        assert len(pool) <= largest
