"""SLO attainment, and the finding for an SLO that no load would meet."""

import json
import math
import time

import pytest

from prefix_router.observability.counters import SloCounters
from prefix_router.observability.slo_tracker import MAX_SAMPLE_AGE_S
from prefix_router.protocol.api import Api
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.protocol.routes import Route
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.attempt_manager import MIN_SAMPLE_INTERVAL_S
from prefix_router.scheduling.events import RequestFinished
from prefix_router.scheduling.request import Request
from prefix_router.simulation.synthetic_text import generate_prose
from tests.observability.stats_harness import StatsHarness, build_body
from tests.support.admin_client import (
    get_finding_kinds,
    get_status,
    post_system_prompt,
    run_status,
    wait_for_status,
)
from tests.support.http_client import get_metric


def finish_request(harness, ttft_s, decode_s, outcome=Outcome.SUCCEEDED, status=200, queued_s=0.0, **fields):
    """A request for 90 tokens, so that the default SLO allows 5 s for each phase."""
    body = build_body(Api.CHAT, generate_prose(str(harness.now), 4000), ["Why?"]) | {"stream": True} | fields
    request = Request(parse_prompt(Api.CHAT, json.dumps(body).encode()), harness.now)
    started_at, scheduler, attempt = harness.now + queued_s, harness.scheduler, None
    harness.now = started_at + ttft_s + decode_s
    if outcome:
        attempt = scheduler.add_request(request, started_at)
        if request.prompt.stream and decode_s:
            scheduler.record_first_token(attempt, started_at + ttft_s)
        scheduler.finish_attempt(attempt, outcome, harness.now, None, 0, 90 * request.prompt.sequence_count)
    route, arrived_at = Route("/", Api.CHAT), request.arrived_at
    harness.events.publish(
        RequestFinished("", route, "", status, arrived_at, harness.now, request, attempt, queued_s)
    )


@pytest.mark.parametrize(
    ("ttft_s", "decode_s", "options", "is_met"),
    [
        (4.9, 4.9, {}, True),
        (5.1, 1, {}, False),
        (1, 1, {"queued_s": 4.1}, False),
        (1, 5.1, {}, False),
        (1, 5.1, {"n": 4}, False),
        (9, 0.9, {"stream": False}, True),
        (1, 9.1, {"stream": False}, False),
        (0, 0, {"outcome": None, "status": 429}, False),
        (0, 0, {"outcome": None, "status": 503}, False),
        (1, 1, {"outcome": Outcome.FAILED}, False),
        (6, 0, {"outcome": Outcome.REJECTED, "status": 400}, None),
        (1, 9, {"outcome": Outcome.CANCELLED}, None),
        (6, 0, {"outcome": Outcome.CANCELLED}, False),
        (6, 0, {"outcome": Outcome.CANCELLED, "status": 0, "stream": False}, None),
        (0, 0, {"outcome": None, "status": 0, "queued_s": 6, "stream": False}, False),
    ],
)
def test_request_meets_its_slo_misses_it_or_is_not_counted(ttft_s, decode_s, options, is_met):
    harness = StatsHarness()
    finish_request(harness, ttft_s, decode_s, **options)
    expected = {} if is_met is None else {"m": {"": SloCounters(1, is_met)}}
    assert harness.stats.traffic.slo_by_model == expected


def test_slow_fleet_is_reported_with_an_slo_that_it_could_meet():
    harness = StatsHarness()
    tracker = harness.stats.slo_tracker
    finish_request(harness, 8, 9)
    assert tracker.list_reports(harness.now) == []
    for _ in range(15):
        finish_request(harness, 8, 9)
    [report] = tracker.list_reports(harness.now)
    assert (report.model, report.infeasible_count, report.request_count) == ("m", 16, 16)
    assert report.suggested_slo.ttft_s == pytest.approx(16, rel=0.2)
    assert report.suggested_slo.tpot_s == pytest.approx(0.2, rel=0.2)
    assert tracker.list_reports(harness.now + MAX_SAMPLE_AGE_S) == []


def test_misses_caused_by_queueing_are_not_reported():
    harness = StatsHarness()
    for _ in range(16):
        finish_request(harness, 0.1, 1, queued_s=10)
    assert harness.stats.traffic.slo_by_model["m"][""].attainment == 0
    assert harness.stats.slo_tracker.list_reports(harness.now) == []


def test_admin_port_reports_attainment_and_a_reloaded_slo_applies(start_replicas, start_router):
    router = start_router({"replicas": start_replicas(1, "--model=m").urls, "slo": {"ttft": 600, "tpot": 60}})
    assert get_status(router)["slo_attainment"] is None
    assert math.isnan(get_metric(router.admin_url, "prefix_router_cost_model_log_error"))
    for index in range(5):
        post_system_prompt(router, generate_prose(f"met {index}", 6000), model="m", stream=True)
    router.update_config(slo={"ttft": 0.0001, "tpot": 0.0001})
    wait_for_status(router, lambda status: status["slo"]["ttft"] == 0.0001)
    for index in range(15):
        time.sleep(MIN_SAMPLE_INTERVAL_S)  # So that the cost model samples each one.
        post_system_prompt(router, generate_prose(f"missed {index}", 6000), model="m", stream=True)

    status = wait_for_status(router, lambda status: status["requests"] == 20)
    assert status["slo_attainment"] == status["models"][0]["slo_attainment"] == 0.25
    assert get_metric(router.admin_url, "prefix_router_slo_attainment_ratio", model="m", tenant="") == 0.25
    assert get_metric(router.admin_url, "prefix_router_cost_model_log_error") > 0
    assert "SLO met by 25.0% of requests" in run_status(router).stdout
    finding = status["findings"][get_finding_kinds(status).index("slo_infeasible")]
    assert "15 of the last 20 requests" in finding["message"]
    assert "scheduling them for throughput" in finding["message"]
    assert "It could meet `slo: {ttft: " in finding["remedy"]
