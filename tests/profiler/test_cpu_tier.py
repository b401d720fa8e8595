"""The CPU tier experiment of `measure`, against a mock replica."""

import json
from math import inf

import aiohttp
import msgspec
import pytest

from prefix_router.profiler.client import CompletionTiming, ReplicaClient
from prefix_router.profiler.cpu_tier import CpuTierProfiler
from prefix_router.profiler.fit import fit_engine_parameters
from prefix_router.profiler.measurements import DecodeTiming, Measurements, PrefixTiming
from prefix_router.profiler.output import format_summary
from prefix_router.profiler.prompts import TextGenerator
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.profile import EngineProfile
from tests.profiler.test_measure import run_cli

GPU_TOKENS = 8192
KV_BYTES_PER_TOKEN = EngineProfile().kv_bytes_per_token


class UnreportedSizeClient(ReplicaClient):
    """Sees the replica as vLLM 0.26, which has no kv_offload_config_info."""

    has_cached_tokens = True
    completion_count = 0

    async def fetch_metrics(self):
        metrics = await super().fetch_metrics()
        return msgspec.structs.replace(metrics, cpu_cache_tokens=None, cpu_cache_bytes=None)

    async def time_completion(self, *arguments):
        self.completion_count += 1
        timing = await super().time_completion(*arguments)
        return timing if self.has_cached_tokens else msgspec.structs.replace(timing, cached_tokens=None)


def create_measurements(metrics):
    timings = [CompletionTiming(tokens * 1e-5, tokens, 0, 1) for tokens in (500, 1000, 2000)]
    prefixes = [PrefixTiming(timing, timing) for timing in timings]
    return Measurements("simulated", metrics, prefixes, [DecodeTiming(500, 0.001)], *[timings] * 4)


@pytest.fixture
def profile_tier(start_replicas):
    """Runs the experiment alone. Its deadline passes at the first progress message with `timeout_at`."""

    async def run(cpu_tokens, has_cached_tokens=True, deadline=inf, timeout_at=None):
        replica = start_replicas(1, f"--cache-tokens={GPU_TOKENS}", f"--cpu-cache-tokens={cpu_tokens}")

        def on_progress(message):
            if timeout_at and timeout_at in message:
                profiler._deadline = 0

        async with aiohttp.ClientSession() as session:
            client = UnreportedSizeClient(session, replica.url, None, 30)
            client.has_cached_tokens = has_cached_tokens
            await client.time_completion("simulated", "A first request")
            measurements = create_measurements(await client.fetch_metrics())
            profiler = CpuTierProfiler(client, measurements, TextGenerator(), deadline, on_progress)
            await profiler.run()
        return measurements, client.completion_count - 1

    return run


def test_measure_reports_cpu_hits_and_simulate_uses_the_tier(start_replicas, tmp_path):
    replica = start_replicas(1, "--cache-tokens=16384", "--cpu-cache-tokens=65536", "--max-model-len=2048")

    result = run_cli("measure", replica.url, "--out", tmp_path)

    assert result.exit_code == 0, result.output
    for report in result.stdout, (tmp_path / "report.html").read_text():
        assert "CPU hit TTFT" in report and "holds 65,536 tokens (8 GiB), 4.0x the GPU cache" in report
    assert "CPU hit" in (tmp_path / "prefixes.svg").read_text()
    cpu_hits = [
        prefix["cpu_hit"] for prefix in json.loads((tmp_path / "timings.json").read_text())["prefixes"]
    ]
    assert all(hit["cached_tokens"] >= hit["prompt_tokens"] - 64 for hit in cpu_hits)
    engine = json.loads((tmp_path / "profile.json").read_text())["engine"]
    assert (engine["cpu_cache_tokens"], engine["kv_bytes_per_token"]) == (65_536, KV_BYTES_PER_TOKEN)
    sweep = json.loads(
        run_cli("simulate", "--profile", tmp_path, "--load=2", "--duration=9", "--json=-").stdout
    )
    assert {outcome["cpu_cache_tokens"] for outcome in sweep["outcomes"]} == {65_536}
    assert sweep["load_token_s"] == engine["load_token_s"]


def test_a_tier_no_larger_than_the_gpu_cache_is_reported_and_not_timed(start_replicas, tmp_path):
    replica = start_replicas(1, "--cache-tokens=16384", "--cpu-cache-tokens=8192", "--max-model-len=512")

    result = run_cli("measure", replica.url, "--out", tmp_path)

    assert "Raise --kv-offloading-size" in result.stdout and "CPU hit TTFT" not in result.stdout
    engine = json.loads((tmp_path / "profile.json").read_text())["engine"]
    assert engine["cpu_cache_tokens"] == 8192 and "load_token_s" not in engine


@pytest.mark.parametrize(
    ("cpu_tokens", "has_cached_tokens"), [(12_288, True), (32_768, False), (102_400, True)]
)
async def test_an_unreported_size_is_found_by_experiment(profile_tier, cpu_tokens, has_cached_tokens):
    measurements, _ = await profile_tier(cpu_tokens, has_cached_tokens)

    tier = measurements.cpu_tier
    assert (tier.size_source, tier.kv_bytes_per_token) == ("experiment", KV_BYTES_PER_TOKEN)
    assert tier.cache_tokens == pytest.approx(cpu_tokens, rel=0.02)


async def test_an_unreported_tier_smaller_than_the_gpu_cache_gives_no_size(profile_tier):
    measurements, _ = await profile_tier(GPU_TOKENS // 2)
    assert measurements.cpu_tier is None and "No prompt was loaded" in measurements.notes[0]


async def test_a_replica_without_a_tier_receives_no_request(profile_tier):
    measurements, completion_count = await profile_tier(0)
    assert (measurements.cpu_tier, measurements.notes, completion_count) == (None, [], 0)


async def test_the_experiment_does_not_start_after_its_deadline(profile_tier):
    measurements, completion_count = await profile_tier(32_768, deadline=0)
    assert completion_count == 0 and "raise --seconds" in measurements.notes[0]


async def test_a_timeout_leaves_a_lower_bound_on_the_size(profile_tier):
    measurements, _ = await profile_tier(102_400, timeout_at="at least")

    assert GPU_TOKENS < measurements.cpu_tier.cache_tokens < 102_400
    summary = format_summary(measurements)
    assert "The CPU tier holds at least" in summary and "raise --seconds" in summary


@pytest.mark.parametrize(("slope_s", "expected_s"), [(2.5e-6, 2.5e-6), (-1e-7, 0)])
def test_the_fitted_load_time_excludes_a_fixed_overhead_and_is_not_negative(slope_s, expected_s):
    measurements = create_measurements(EngineMetrics(prefix_caching=True))
    for prefix in measurements.prefixes:
        tokens = prefix.warm.prompt_tokens
        prefix.cpu_hit = CompletionTiming(prefix.warm.latency_s + 0.004 + slope_s * tokens, tokens, tokens, 1)

    assert fit_engine_parameters(measurements).apply_to(EngineProfile()).load_token_s == expected_s
