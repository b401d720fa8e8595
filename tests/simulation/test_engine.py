from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.simulation.block_pool import BlockPool
from prefix_router.simulation.clock import ClockedEngine, VirtualClock
from prefix_router.simulation.engine import Engine, Sequence
from prefix_router.simulation.profile import EngineProfile
from tests.support.sequences import measure_cached_tokens, run_until_idle

SMALL_PROFILE = EngineProfile(cache_tokens=96, block_tokens=4, step_tokens=16)
hypothesis_settings = settings(max_examples=120, deadline=None, derandomize=True)
with_and_without_cpu_tier = pytest.mark.parametrize("cpu_cache_tokens", [0, 400])


def build_sequence(text_id, prompt_tokens, output_tokens=1, block_tokens=4):
    """Block 0 has the same hash for every `text_id`."""
    hashes = [block and text_id * 10_000 + block for block in range(prompt_tokens // block_tokens)]
    return Sequence(hashes, prompt_tokens, output_tokens)


sequence_arguments = st.tuples(st.integers(1, 4), st.integers(1, 50), st.integers(1, 40))


@pytest.mark.parametrize(("prompt_tokens", "expected_cached_tokens"), [(128, 96), (129, 128), (31, 0)])
def test_only_full_blocks_hit_and_the_last_token_is_recomputed(prompt_tokens, expected_cached_tokens):
    engine = Engine(EngineProfile(block_tokens=32))
    assert [
        measure_cached_tokens(engine, build_sequence(1, prompt_tokens, block_tokens=32)) for _ in range(2)
    ] == [0, expected_cached_tokens]


def test_step_times_follow_the_formula():
    steps = run_until_idle(Engine(EngineProfile(speed=2)), build_sequence(1, 10_000, 2, block_tokens=64))
    assert [2 * step.duration_s for step in steps] == pytest.approx(
        [
            8192 * 22e-6 + 0.9e-9 * 8192 * 8191 / 2,
            1808 * 22e-6 + 0.9e-9 * (1808 * 8192 + 1808 * 1807 / 2),
            6.5e-3 + 46e-9 * 10_000,
        ]
    )
    assert [(len(step.started), len(step.finished)) for step in steps] == [(0, 0), (1, 0), (0, 1)]


def test_eviction_starts_at_the_tail_of_the_least_recently_used_prompt():
    engine = Engine(SMALL_PROFILE)
    for text_id, prompt_tokens in [(1, 40), (2, 40), (3, 32)]:  # 10 + 9 + 7 blocks, in a cache of 24.
        run_until_idle(engine, build_sequence(text_id, prompt_tokens))
    assert [
        len(engine.block_pool.find_cached_prefix(build_sequence(text_id, 40).block_hashes))
        for text_id in (1, 2, 3)
    ] == [
        8,
        10,
        8,
    ]


def test_generated_tokens_are_cached_when_their_hashes_are_known():
    engine = Engine(SMALL_PROFILE)
    run_until_idle(engine, Sequence([1, 2, 3, 4], 6, 10))
    assert (
        measure_cached_tokens(engine, Sequence([1, 2, 3, 4], 18, 1)) == 12
    )  # The last output token has no KV.


def test_a_prompt_that_does_not_fit_blocks_the_waiting_queue():
    first, large, small = build_sequence(1, 60, 8), build_sequence(2, 60), build_sequence(3, 4)
    steps = run_until_idle(Engine(SMALL_PROFILE), first, large, small)
    assert [sequence for step in steps for sequence in step.finished] == [first, large, small]


def test_the_newest_sequence_is_preempted_and_still_finishes():
    engine = Engine(SMALL_PROFILE)
    old, new = build_sequence(1, 20, 60), build_sequence(2, 20, 60)
    steps = run_until_idle(engine, old, new)
    assert [sequence for step in steps for sequence in step.finished] == [old, new]
    assert (engine.preemptions, engine.output_tokens) == (1, 120)


def test_a_sequence_longer_than_the_cache_is_rejected():
    with pytest.raises(ValueError, match="96 tokens"):
        Engine(SMALL_PROFILE).add_sequence(build_sequence(1, 90, 7))


@hypothesis_settings
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 8)), max_size=30))
def test_the_cache_keeps_the_most_recently_used_blocks(prompts):
    cache, lru_hashes = BlockPool(12), []
    for text_id, length in prompts:
        hashes = build_sequence(text_id, 4 * length).block_hashes
        hit_blocks = cache.find_cached_prefix(hashes)
        assert len(hit_blocks) == sum(block in lru_hashes for block in hashes)
        cache.acquire_blocks(hit_blocks)
        new_blocks = cache.allocate_blocks(length - len(hit_blocks))
        cache.cache_blocks(new_blocks, hashes[len(hit_blocks) :])
        cache.release_blocks(hit_blocks + new_blocks)
        lru_hashes = (hashes + [block for block in lru_hashes if block not in hashes])[:12]


@with_and_without_cpu_tier
@hypothesis_settings
@given(st.lists(st.one_of(sequence_arguments, st.integers(0, 20), st.none(), st.none()), max_size=60))
def test_no_interleaving_of_arrivals_aborts_and_steps_leaks_blocks(cpu_cache_tokens, events):
    profile = replace(SMALL_PROFILE, cpu_cache_tokens=cpu_cache_tokens, load_token_s=1e-3)
    engine, added, aborted, steps = Engine(profile), [], set(), []
    run_until_idle(engine, *[build_sequence(text_id, 50) for text_id in range(1, 5)])
    engine.output_tokens = 0
    for event in events:
        if isinstance(event, tuple):
            added.append(build_sequence(*event))
            engine.add_sequence(added[-1])
        elif event is not None and added:
            aborted.add(aborted_sequence := added[event % len(added)])
            engine.abort_sequence(aborted_sequence)
        elif engine.has_unfinished_sequences:
            steps.append(engine.step())
        in_use = {block for sequence in added for block in sequence.block_ids}
        assert len(in_use) + engine.block_pool.free_block_count == engine.block_pool.block_count
    steps += run_until_idle(engine)
    for sequence in set(added) - aborted:
        assert sum(step.started.count(sequence) for step in steps) == 1
        assert sum(step.finished.count(sequence) for step in steps) == 1
        assert engine.count_generated_tokens(sequence) == sequence.output_tokens
    assert engine.block_pool.free_block_count == engine.block_pool.block_count
    assert engine.output_tokens == sum(map(engine.count_generated_tokens, added))


@with_and_without_cpu_tier
@hypothesis_settings
@given(
    st.lists(
        st.tuples(st.integers(0, 99), sequence_arguments), min_size=1, max_size=10, unique_by=lambda a: a[0]
    )
)
def test_fast_forward_does_not_change_event_times(cpu_cache_tokens, arrivals):
    class EngineWithoutFastForward(Engine):
        def count_skippable_steps(self):
            return 0

    def record_timeline(engine):
        clock, times = VirtualClock(), []
        clocked_engine = ClockedEngine(
            engine, clock, lambda step: times.extend([clock.now] * len(step.started + step.finished))
        )
        run_until_idle(engine, *[build_sequence(text_id, 50) for text_id in range(1, 8)])
        for tick, arguments in sorted(arrivals):
            clock.run_until(tick * 0.0071234)
            times.append(clocked_engine.get_metrics().output_tokens)
            clocked_engine.add_sequence(build_sequence(*arguments))
        clock.run_until(1000)
        return times

    profile = EngineProfile(cache_tokens=192, block_tokens=4, step_tokens=16, decode_context_s=1.1e-5)
    profile = replace(profile, cpu_cache_tokens=cpu_cache_tokens, load_token_s=1.3e-3)
    assert record_timeline(Engine(profile)) == pytest.approx(
        record_timeline(EngineWithoutFastForward(profile)), abs=1e-9
    )
