"""`measure` against a mock replica, and the profile file that it writes for `simulate`."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from loadtests.support.processes import find_free_port
from prefix_router.cli.main import app
from prefix_router.cluster.probes import MAX_RESPONSE_BYTES
from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.profiler.client import CompletionTiming, ReplicaClient
from prefix_router.profiler.experiments import PREFIX_LENGTHS
from prefix_router.profiler.fit import fit_engine_parameters
from prefix_router.profiler.measurements import DecodeTiming, Measurements, PrefixTiming
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.profile_file import ProfileError, read_profile

# Measured on vLLM on a CPU by the release that introduced the format. Never edit it.
PROFILE_V1_PATH = Path(__file__).with_name("profile-v1.json")


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200", "VLLM_API_KEY": None})


def get_cached_tokens(timings):
    return [timing["cached_tokens"] for timing in timings]


def test_measure_writes_timings_charts_and_a_profile_that_simulate_loads(start_replicas, tmp_path):
    replica = start_replicas(1, "--cache-tokens=64000", "--model=<b>", "--api-key=key")

    result = run_cli("measure", f"{replica.url}/v1/", "--out", tmp_path, "--api-key=key")

    assert result.exit_code == 0, result.output
    timings = json.loads((tmp_path / "timings.json").read_text())
    cold_timings, warm_timings = (
        [prefix[kind] for prefix in timings["prefixes"]] for kind in ("cold", "warm")
    )
    assert [cold["prompt_tokens"] for cold in cold_timings] == pytest.approx(PREFIX_LENGTHS, rel=0.1)
    assert all(warm["cached_tokens"] > warm["prompt_tokens"] - 70 for warm in warm_timings)
    assert not any(get_cached_tokens(cold_timings + timings["turns_not_reused"] + timings["stamp_in_front"]))
    assert len(timings["turns_reused"]) == 20 and all(get_cached_tokens(timings["turns_reused"][1:]))
    assert all(get_cached_tokens(timings["stamp_at_end"][1:]))
    plots = [ElementTree.parse(path) for path in tmp_path.glob("*.svg")]
    assert [len(plot.findall(".//{*}path[@class='line reactive nofill']")) for plot in plots] == [2, 2, 2]
    assert "<b>" not in (tmp_path / "report.html").read_text()

    sweep = json.loads(
        run_cli("simulate", "--profile", tmp_path, "--load=2", "--duration=30", "--json=-").stdout
    )
    assert {outcome["cache_tokens"] for outcome in sweep["outcomes"]} == {64_000}
    assert "'<b>'" in sweep["engine"] and "H100" not in sweep["engine"]


def test_a_short_context_and_disabled_prefix_caching_are_reported(start_replicas, tmp_path):
    replica = start_replicas(1, "--max-model-len=1024", "--no-prefix-caching")

    result = run_cli("measure", replica.url, "--out", tmp_path)

    assert "cut to fit the replica's 1,024 tokens" in result.stdout
    assert "--enable-prefix-caching" in result.stdout
    assert read_profile(tmp_path).engine.prefix_caching is False


def test_invalid_arguments_report_the_cause(start_replicas, start_router, tmp_path):
    authenticated_url, router = (
        start_replicas(1, "--api-key=key").url,
        start_router({"replicas": start_replicas().urls}),
    )
    (tmp_path / "file").touch()
    for arguments, cause in [
        ([f"127.0.0.1:{find_free_port()}"], "cannot reach"),
        ([authenticated_url], "needs a key"),
        ([authenticated_url, "--api-key=wrong"], "refused the key"),
        ([authenticated_url, "--api-key=key", "--model=other"], "serves 'simulated', not 'other'"),
        ([router.url], "is a router"),
        ([authenticated_url, "--out", tmp_path / "file"], "cannot write"),
    ]:
        result = run_cli("measure", "--out", tmp_path, *arguments)
        assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize("latency_factor", [1 / 15, 1, 100])
def test_the_fit_recovers_the_engine_parameters_at_any_speed(latency_factor):
    expected = EngineProfile(speed=1 / latency_factor)
    timings = [
        CompletionTiming(expected.estimate_prefill_s(tokens), tokens, 0, 1) for tokens in PREFIX_LENGTHS
    ]
    decodes = [DecodeTiming(tokens, expected.estimate_step_s(1, 0, tokens)) for tokens in (100, 8000)]
    measurements = Measurements(
        "model",
        EngineMetrics(prefix_caching=True),
        [PrefixTiming(timing, timing) for timing in timings],
        decodes,
    )

    fitted = fit_engine_parameters(measurements).apply_to(EngineProfile())

    for step in (1, 0, 100), (64, 0, 400_000), (8192, 8192 * 50_000, 0):
        assert fitted.estimate_step_s(*step) == pytest.approx(expected.estimate_step_s(*step), rel=0.02)


@pytest.mark.parametrize("prompt_lengths", [PREFIX_LENGTHS, (100, 400)])
def test_the_fit_clamps_the_quadratic_term_at_zero_for_sublinear_latency(prompt_lengths):
    timings = [CompletionTiming(0.01 * tokens**0.9, tokens, 0, 1) for tokens in prompt_lengths]
    prefixes = [PrefixTiming(timing, timing) for timing in timings]

    fitted = fit_engine_parameters(
        Measurements("model", EngineMetrics(), prefixes, [DecodeTiming(100, 0.001)])
    )

    assert fitted.prefill_pair_s == 0 and 0.003 < fitted.token_s < 0.006


async def test_a_metrics_page_above_the_response_size_limit_is_parsed():
    histogram_line = 'vllm:e2e_request_latency_seconds_bucket{le="1.0"} 0.0\n'
    page = histogram_line * (MAX_RESPONSE_BYTES // len(histogram_line) + 1)
    page += render_metrics_page(EngineMetrics(cache_tokens=64_000), "model", 16, 1.0)

    async def handle_metrics(request):
        return web.Response(text=page)

    replica_app = web.Application()
    replica_app.router.add_get("/metrics", handle_metrics)
    async with TestServer(replica_app) as server, aiohttp.ClientSession() as session:
        metrics = await ReplicaClient(
            session, f"http://{server.host}:{server.port}", None, 30
        ).fetch_metrics()

    assert (metrics.cache_tokens, metrics.block_tokens) == (64_000, 16)


def test_timings_json_keeps_its_field_names():
    timing = CompletionTiming(0.1, 100, 0, 1)
    measurements = Measurements(
        "model", EngineMetrics(), [PrefixTiming(timing, timing)], [DecodeTiming(100, 0.01)]
    )

    fields = measurements.to_json_object()

    assert " ".join(fields) == (
        "model report prefixes decodes turns_reused turns_not_reused stamp_in_front stamp_at_end notes "
        "cpu_tier"
    )
    assert " ".join(fields["report"]).startswith(
        "cache_tokens block_tokens prefix_caching started_at running waiting kv_usage queried_tokens "
        "hit_tokens prompt_tokens reply_tokens preemptions finished_requests finished_sequences engine work"
    )
    assert " ".join(fields["prefixes"][0]["cold"]) == "seconds prompt_tokens cached_tokens reply_tokens"
    assert " ".join(fields["decodes"][0]) == "context_tokens token_s"


def test_version_1_profile_is_readable():
    stored_parameters = json.loads(PROFILE_V1_PATH.read_text())["engine"]
    assert (
        read_profile(PROFILE_V1_PATH).engine.apply_to(EngineProfile())
        == replace(EngineProfile(), **stored_parameters)
        != EngineProfile()
    )


def test_version_1_profile_without_tier_fields_keeps_a_recorded_tier():
    recorded = EngineProfile(cpu_cache_tokens=500_000, load_token_s=1e-6, kv_bytes_per_token=4096)
    profile = read_profile(PROFILE_V1_PATH).engine.apply_to(recorded)
    assert (profile.cpu_cache_tokens, profile.load_token_s, profile.kv_bytes_per_token) == (
        500_000,
        1e-6,
        4096,
    )


def test_bom_crlf_and_quoted_numbers_parse_to_the_same_profile(tmp_path):
    text = PROFILE_V1_PATH.read_text().replace('"profile_version": 1', '"profile_version": "1"')
    (tmp_path / "profile.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_profile(tmp_path) == read_profile(PROFILE_V1_PATH)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"profile_version": 1', '"profile_version": 2', "version 2 profile"),
        ('"token_s": ', '"token_s": -', "token_s"),
        ('"token_s": ', '"kv_bytes_per_token": 0, "token_s": ', "kv_bytes_per_token"),
        ("cache_tokens", "cache_size", "cache_size"),
        ("}", "", "not a profile"),
    ],
)
def test_an_invalid_profile_reports_the_cause(tmp_path, old, new, cause):
    (tmp_path / "profile.json").write_text(PROFILE_V1_PATH.read_text().replace(old, new))
    with pytest.raises(ProfileError, match=cause):
        read_profile(tmp_path)
