import json
from dataclasses import replace
from pathlib import Path

import pytest

from loadtests.support.cache_workload import generate_requests, simulate_hits
from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.protocol.engine_metrics import parse_server_metrics
from prefix_router.simulation.clock import ClockedEngine, VirtualClock
from prefix_router.simulation.engine import MAX_EMPTY_STEP_S, Engine, Sequence
from prefix_router.simulation.profile import EngineProfile
from tests.support.sequences import measure_cached_tokens, run_until_idle

LOAD_TOKEN_S = 0.01
PROFILE = EngineProfile(cache_tokens=96, block_tokens=4, cpu_cache_tokens=400, load_token_s=LOAD_TOKEN_S)
# Written by `python -m loadtests.cache_check --output`, from vLLM 0.36.
VLLM_RESULTS_DIRECTORY = Path(__file__).with_name("vllm_hits")


def build_sequence(text_id, prompt_tokens=21, output_tokens=1):
    hashes = range(text_id * 1000, text_id * 1000 + (prompt_tokens + output_tokens) // 4)
    return Sequence(hashes, prompt_tokens, output_tokens)


def create_engine_with_offloaded(*sequences, profile=PROFILE):
    """Runs `sequences`, then evicts them from the GPU with one long output."""
    engine = Engine(profile)
    for sequence in [*sequences, build_sequence(99, 1, 95)]:
        run_until_idle(engine, sequence)
    return engine


def measure_first_token_times(engine, *sequences):
    clock, times = VirtualClock(), {}
    clocked_engine = ClockedEngine(
        engine, clock, lambda step: times.update(dict.fromkeys(step.started, clock.now))
    )
    for sequence in sequences:
        clocked_engine.add_sequence(sequence)
    clock.run_until(100)
    return [times[sequence] for sequence in sequences]


@pytest.mark.parametrize("name", ["large_tier", "small_tier"])
def test_hits_in_each_tier_equal_those_measured_on_vllm(name):
    record = json.loads((VLLM_RESULTS_DIRECTORY / f"{name}.json").read_text())
    profile = EngineProfile(**record["profile"])
    requests = generate_requests(profile, record["seed"], len(record["hits"]), record["batch_size"])
    assert [list(hits) for hits in simulate_hits(profile, requests)] == record["hits"]


def test_prompt_blocks_are_offloaded_and_generated_blocks_are_not():
    engine = create_engine_with_offloaded(build_sequence(1, 21, 20))
    assert measure_cached_tokens(engine, build_sequence(1, 41)) == 20


def test_the_counters_split_hits_by_tier_and_survive_the_metrics_page():
    engine = create_engine_with_offloaded(build_sequence(1), profile=replace(PROFILE, speed=2))
    assert [measure_cached_tokens(engine, build_sequence(1, length)) for length in (9, 21)] == [8, 20]
    metrics = parse_server_metrics(render_metrics_page(engine.get_metrics(), "model", 4, 1).encode())
    assert (metrics.hit_tokens, metrics.cpu_hit_tokens, metrics.cpu_cache_tokens) == (8, 20, 400)
    assert metrics.load_s == pytest.approx(20 * LOAD_TOKEN_S / 2)


def test_loads_share_one_link_and_do_not_delay_other_sequences():
    engine = create_engine_with_offloaded(build_sequence(1), build_sequence(2))
    times = measure_first_token_times(engine, build_sequence(1), build_sequence(2), build_sequence(3))
    load_s, step_s = 20 * LOAD_TOKEN_S, PROFILE.min_step_s
    assert times == pytest.approx([load_s + step_s, 2 * load_s + step_s, step_s], abs=1e-5)


def test_a_loading_sequence_is_waiting_and_holds_gpu_blocks_even_after_an_abort():
    engine, sequence = create_engine_with_offloaded(build_sequence(1)), build_sequence(1)
    engine.add_sequence(sequence)
    assert engine.step().duration_s == MAX_EMPTY_STEP_S
    assert (len(engine.waiting), len(engine.running), engine.block_pool.free_block_count) == (1, 0, 19)
    engine.abort_sequence(sequence)
    assert (len(engine.waiting), engine.block_pool.free_block_count) == (0, 19)
    assert not any(step.started for step in run_until_idle(engine))
    assert engine.block_pool.free_block_count == PROFILE.block_count


def test_concurrent_sequences_load_a_shared_prefix_once():
    engine = create_engine_with_offloaded(build_sequence(1))
    run_until_idle(engine, *[build_sequence(1) for _ in range(3)])
    metrics = engine.get_metrics()
    assert (metrics.hit_tokens, metrics.external_hit_tokens) == (40, 20)


def test_a_load_leaves_room_for_the_prompts_of_earlier_loads():
    engine = create_engine_with_offloaded(build_sequence(1, 41), build_sequence(2, 41))
    sequences = [build_sequence(1, 80), build_sequence(2, 80)]
    for sequence in sequences:
        engine.add_sequence(sequence)
    engine.step()
    assert [len(sequence.block_ids) for sequence in sequences] == [10, 0]
    assert [sequence for step in run_until_idle(engine) for sequence in step.finished] == sequences


def test_a_prompt_longer_than_the_tier_stores_its_head():
    engine = create_engine_with_offloaded(
        build_sequence(1, 81), profile=replace(PROFILE, cpu_cache_tokens=40)
    )
    assert measure_cached_tokens(engine, build_sequence(1, 81)) == 40


def test_a_store_does_not_evict_the_hit_of_a_later_lookup_in_the_same_step():
    engine = create_engine_with_offloaded(build_sequence(1), profile=replace(PROFILE, cpu_cache_tokens=20))
    repeated = build_sequence(1)
    run_until_idle(engine, build_sequence(2), repeated)
    assert repeated.cached_tokens == 20
