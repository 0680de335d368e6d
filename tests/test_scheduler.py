"""Who is in the batch, and when. No model takes part."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.sampler.generation import Generation
from burnish.sampler.protocol import Request
from burnish.sampler.scheduler import Scheduler
from burnish.types import Sampling


def generation(prompt=(5, 6), max_tokens=256, **request):
    return Generation(Request(prompt, Sampling(1.0, max_tokens, stop_ids=(1,)), **request))


def admit(scheduler, *arriving):
    scheduler.waiting.extend(arriving)
    groups = list(scheduler.admit().values())
    scheduler.start(one for group in groups for one in group)
    return groups


def test_the_last_rows_fill_gaps_and_then_requests_join_in_order():
    scheduler = Scheduler(max_sequences=4, cache_tokens=1000)
    waiting = [generation((n,), max_tokens=1 if n < 2 else 5) for n in range(7)]
    assert admit(scheduler, *waiting) == [[one] for one in waiting[:4]]
    for one in scheduler.running:
        one.add(9, 0.0)
    assert scheduler.retire() == (waiting[:2], [2, 3])
    assert admit(scheduler) == [[one] for one in waiting[4:6]]
    assert scheduler.running == waiting[2:6]


def test_a_shared_prompt_counts_once_and_a_large_request_is_never_starved():
    twins = (generation((1,) * 100, max_tokens=10) for _ in range(5))
    assert list(map(len, admit(Scheduler(64, cache_tokens=140), *twins))) == [4]
    assert len(admit(Scheduler(64, cache_tokens=140), generation((1,) * 500))) == 1


def test_adapters_and_salts_share_a_batch_but_no_prompt():
    kinds = [{}, {"adapter": "a"}, {"adapter": "b"}, {"adapter": "a", "cache_salt": "mine"}]
    waiting = [generation(**kind) for kind in kinds * 2]
    assert admit(Scheduler(64, 10_000), *waiting) == [waiting[n::4] for n in range(4)]


def test_adapters_that_cannot_be_mixed_take_turns_in_the_order_of_arrival():
    scheduler = Scheduler(64, 10_000, mixes_adapters=False)
    waiting = [generation(adapter=adapter, max_tokens=1) for adapter in ("a", "a", "b", "a")]
    scheduler.waiting.extend(waiting)
    for turn in waiting[:2], waiting[2:3], waiting[3:]:
        assert (admit(scheduler), admit(scheduler)) == ([turn], [])
        for one in turn:
            one.add(9, 0.0)
        scheduler.retire()


@pytest.mark.parametrize("serving", [False, True])
def test_a_server_fills_even_one_free_row_within_a_few_steps(serving):
    scheduler, late = Scheduler(64, 100_000, serving), generation()
    admit(scheduler, *(generation() for _ in range(63)))
    steps = [admit(scheduler, late), *(admit(scheduler) for _ in range(5))]
    assert not steps[0] and ([[late]] in steps) == serving


@pytest.mark.parametrize(("serving", "rows"), [(False, 2), (True, 64)])
def test_a_server_does_not_set_aside_room_for_the_longest_reply(serving, rows):
    scheduler = Scheduler(64, 16_384, serving)
    admit(scheduler, *(generation((n,) * 50, max_tokens=8000) for n in range(64)))
    assert len(scheduler.running) == rows


@pytest.mark.parametrize(("pads", "rows"), [(True, 3), (False, 64)])
def test_a_long_prompt_takes_room_from_the_others_only_where_they_are_padded(pads, rows):
    scheduler = Scheduler(64, 16_384, serving=True, pads=pads)
    admit(scheduler, generation((9,) * 5000), *(generation((n,) * 20) for n in range(63)))
    assert len(scheduler.running) == rows


def test_an_abandoned_request_leaves_the_queue_at_once():
    scheduler, waiting = Scheduler(1, 1000), [generation() for _ in range(3)]
    admit(scheduler, *waiting)
    scheduler.abandon(waiting[2])
    scheduler.abandon(waiting[0])
    assert list(scheduler.waiting) == [waiting[1]]
    assert scheduler.retire() == ([waiting[0]], [])


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 500)), min_size=1, max_size=8))
def test_a_servers_rows_stay_within_the_cache_and_the_earliest_never_pauses(sizes):
    scheduler = Scheduler(6, 1000, serving=True)
    lengths = {generation((9,) * prompt, max_tokens=5000): reply for prompt, reply in sizes}
    scheduler.waiting.extend(lengths)
    while unfinished := [one for one in lengths if not one.has_ended]:
        admit(scheduler)
        rows = scheduler.running
        assert unfinished[0] in rows
        assert list(scheduler.waiting) == [one for one in unfinished if one not in rows]
        for one in rows:
            one.add(1 if len(one.tokens) + 1 == lengths[one] else 9, 0.0)
        own = max(len(one.request.prompt) + len(one.tokens) - len(one.context) for one in rows)
        copies = len({one.prompt_copy for one in rows})
        assert copies * max(len(one.context) for one in rows) + len(rows) * own <= 1000
        scheduler.retire()
