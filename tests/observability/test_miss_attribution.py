"""Cache miss attribution, and the sampler and counters that it depends on."""

from types import SimpleNamespace

import pytest

from prefix_router.cluster.endpoint import Endpoint
from prefix_router.config.schema import ReplicaConfig
from prefix_router.observability import prefix_history
from prefix_router.observability.counters import MAX_MODEL_TENANT_PAIRS, OVERFLOW_LABEL, Histogram
from prefix_router.observability.engine_counters import EngineCounterTracker
from prefix_router.observability.miss_causes import MissCause
from prefix_router.observability.sampler import AdaptiveSampler
from prefix_router.protocol.api import Api
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.scheduling.events import PlacementRecorded
from prefix_router.simulation.synthetic_text import generate_prose
from tests.observability.stats_harness import StatsHarness, build_body

PROMPT_TOKENS = 2000


def build_conversation(seed, *later_turns):
    return build_body(Api.CHAT, generate_prose(seed, 4 * PROMPT_TOKENS), ["Why?", *later_turns])


def send_second_turn(harness, **options):
    """Returns its avoidable misses by cause, each as a fraction of the first turn's tokens."""
    harness.send_request(build_conversation("first", "Because.", "Really?"), **options)
    misses = harness.stats.records[-1].breakdown.uncached_tokens
    assert misses.pop(MissCause.NEW) < 0.05 * PROMPT_TOKENS
    return {cause: round(tokens / PROMPT_TOKENS, 1) for cause, tokens in misses.items()}


def test_cached_turn_misses_only_its_new_text():
    harness = StatsHarness()
    harness.send_request(build_conversation("first"))
    assert harness.uncached_tokens.keys() == {MissCause.NEW}
    assert send_second_turn(harness) == {}


def test_miss_after_cache_overflow_is_evicted():
    harness = StatsHarness(replicas="a", cache_tokens=3 * PROMPT_TOKENS)
    for seed in "first", "b", "c", "d", "e":
        harness.send_request(build_conversation(seed))
    assert send_second_turn(harness) == {MissCause.EVICTED: 1.0}


def test_reported_hit_below_prediction_is_unexpected():
    harness = StatsHarness()
    harness.send_request(build_conversation("first"))
    assert send_second_turn(harness, cached_fraction=0.3) == {MissCause.UNEXPECTED: 0.7}


def test_miss_on_another_replica_is_moved():
    harness = StatsHarness("round_robin")
    harness.send_request(build_conversation("first"))
    assert send_second_turn(harness) == {MissCause.MOVED: 1.0}


@pytest.mark.parametrize(
    "lose_replica",
    [
        lambda registry, name: registry.reset_cache(name),
        lambda registry, name: registry.set_state(name, is_healthy=False, is_draining=False),
        lambda registry, name: registry.set_state(name, is_healthy=True, is_draining=True),
        lambda registry, name: registry.set_replicas({"c": 1}),
    ],
    ids=["restarted", "down", "drained", "removed"],
)
def test_miss_after_losing_the_replica_is_replica_lost(lose_replica):
    harness = StatsHarness()
    lose_replica(harness.registry, harness.send_request(build_conversation("first")).replica.name)
    assert send_second_turn(harness) == {MissCause.REPLICA_LOST: 1.0}


def test_prefix_placed_by_another_router_is_not_new():
    local, remote = StatsHarness(), StatsHarness()
    remote.events.subscribe(
        PlacementRecorded, lambda event: local.scheduler.apply_remote_placement(event.record, 0.0, local.now)
    )
    local.registry.reset_cache(remote.send_request(build_conversation("first")).replica.name)
    assert send_second_turn(local) == {MissCause.REPLICA_LOST: 1.0}


def test_sampled_attribution_matches_full_attribution():
    def run_traffic(interval_s):
        harness = StatsHarness(replicas="a", interval_s=interval_s, cache_tokens=10_000)
        texts = [generate_prose(str(seed), 600) for seed in range(3000)]
        for index, text in enumerate(texts):
            # Every second request repeats a prompt that has been evicted.
            prompt = texts[index - 301] if index % 2 and index > 300 else text
            harness.send_request({"prompt": prompt}, Api.COMPLETIONS, flush=index % 100 == 99)
        return harness.uncached_tokens, sum(record.breakdown is not None for record in harness.stats.records)

    (exact, full_count), (sampled, sample_count) = run_traffic(1.0), run_traffic(0.001)
    assert sample_count < full_count / 2 == 1500
    assert exact.keys() == {MissCause.NEW, MissCause.EVICTED}
    assert sampled == pytest.approx(exact, rel=0.1)


def test_sample_rate_is_bounded_and_weights_sum_to_the_event_count():
    sampler = AdaptiveSampler(burst=100, rate_per_s=10)
    weights = [sampler.sample_event(index / 1000) for index in range(100_000)]
    assert weights[:100] == [1] * 100
    assert sum(weights) == pytest.approx(len(weights), rel=0.01)
    assert sum(map(bool, weights[50_000:])) == pytest.approx(50 * 10, rel=0.2)
    assert sampler.sample_event(1000.0) and [sampler.sample_event(1000.0 + n) for n in range(5)] == [1] * 5


def test_model_labels_are_bounded():
    harness = StatsHarness()
    for index in range(MAX_MODEL_TENANT_PAIRS + 20):
        harness.send_request(build_body(Api.CHAT, "Hi", [], model=f"{index}{'x' * 500}"))
    rows = harness.stats.traffic.by_model
    assert (len(rows), max(map(len, rows)), OVERFLOW_LABEL in rows) == (MAX_MODEL_TENANT_PAIRS + 1, 100, True)


def test_prefix_history_is_bounded(monkeypatch):
    monkeypatch.setattr(prefix_history, "MAX_BLOCKS_PER_GENERATION", 50)
    history, replica = prefix_history.PrefixHistory(), StatsHarness().registry.replicas["a"]
    blocks = parse_prompt(Api.COMPLETIONS, b'{"prompt": "%b"}' % (b"x" * 1024)).blocks
    history.match_and_insert(blocks, 0, replica)
    assert history.match_and_insert(blocks, 0, replica)[0] == 1024
    for block_hash in range(110):
        history.insert_hashes([block_hash], replica)
    assert history.match_and_insert(blocks, 0, replica) == (0, None)


def test_engine_counters_start_at_the_first_scrape_and_survive_restarts():
    tracker = EngineCounterTracker()

    def record_scrape(endpoint, queried, hit, started_at):
        endpoint.metrics = EngineMetrics(queried_tokens=queried, hit_tokens=hit, started_at=started_at)
        tracker.update_counters({"a": endpoint})
        return tracker.counters.total.queried_tokens, tracker.counters.total.hit_tokens

    first, replacement = (Endpoint(ReplicaConfig(url, "a"), SimpleNamespace()) for url in ("one", "two"))
    assert record_scrape(first, 1000, 900, 1.0) == (0, 0)
    assert record_scrape(first, 1100, 950, 1.0) == (100, 50)
    assert record_scrape(first, None, None, None) == (100, 50)
    assert record_scrape(first, 2000, 1000, 2.0) == (2100, 1050)
    assert record_scrape(replacement, 9000, 9000, 3.0) == (2100, 1050)


def test_tier_counters_never_decrease_when_a_load_is_later_attributed_to_the_store():
    tracker, endpoint = EngineCounterTracker(), Endpoint(ReplicaConfig("one", "a"), SimpleNamespace())
    totals = []
    for external_tokens, storage_tokens in (0, 0), (100, 0), (100, 100), (400, 100):
        endpoint.metrics = EngineMetrics(
            queried_tokens=1000,
            hit_tokens=0,
            external_hit_tokens=external_tokens,
            storage_hit_tokens=storage_tokens,
        )
        tracker.update_counters({"a": endpoint})
        totals.append((tracker.counters.total.hit_tokens, *tracker.counters.total.tier_tokens))
    assert totals[1:] == [(100, 0, 100, 0), (100, 0, 100, 100), (400, 0, 300, 100)]


def test_histogram_interpolates_quantiles():
    histogram = Histogram()
    assert histogram.estimate_quantile(0.5) is None
    histogram.observe_batch([0.0] * 50 + [1.2] * 49 + [1e6])
    assert [histogram.estimate_quantile(quantile) for quantile in (0.5, 0.745, 1)] == [0.0, 1.25, 300.0]
