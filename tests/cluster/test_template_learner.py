"""The router learns each model's chat template from /tokenize, and routes by it."""

import asyncio
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.support.processes import TIMEOUT_S
from loadtests.support.template_cases import build_request, build_steps
from prefix_router.cluster import cluster as cluster_module
from prefix_router.cluster import probes, template_learner
from prefix_router.cluster.template_learner import InconclusiveProbeError, probe_template
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.api import Api
from prefix_router.protocol.chat_template import UNKNOWN_TEMPLATE, ServedModel
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.protocol.template_probes import build_template_probes
from tests.cluster.cluster_runner import run_cluster
from tests.support.fake_engine import build_vllm_page
from tests.support.fake_template import FakeTemplate, run_template_replica
from tests.support.http_client import post
from tests.support.scripted_replica import CHAT

TOOLS_FIRST = FakeTemplate(("tools", "system"))
CALLS_PER_ROUND = len(build_template_probes()) + 1


@pytest.fixture
def replica(stack, monkeypatch):
    monkeypatch.setattr(cluster_module, "MIN_POLL_INTERVAL_S", 0.02)
    monkeypatch.setattr(template_learner, "MIN_RETRY_INTERVAL_S", 0.02)
    return stack.enter_context(run_template_replica(metrics=build_vllm_page().encode()))


def fetch_template(replica, api_key=None):
    async def run_probe():
        async with probes.create_session() as session:
            return await probe_template(session, ReplicaConfig(replica.url, "a", api_key=api_key), "m")

    return asyncio.run(run_probe())


async def wait_for_template(cluster, template, model="m"):
    expected = template.infer_rules()
    async with asyncio.timeout(TIMEOUT_S):
        while cluster.templates.served_models.get(model, ServedModel("")).template != expected:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_each_model_is_probed_on_one_replica(stack, replica):
    same_model = stack.enter_context(run_template_replica())
    other_model = stack.enter_context(run_template_replica(TOOLS_FIRST, models=("other",)))

    async def learn_templates():
        async with run_cluster(b=same_model.url, a=replica.url, c=other_model.url) as (cluster, _):
            await wait_for_template(cluster, replica.template)
            await wait_for_template(cluster, TOOLS_FIRST, "other")

    asyncio.run(learn_templates())
    call_counts = [len(server.tokenize_calls) for server in (replica, same_model, other_model)]
    assert call_counts == [CALLS_PER_ROUND, 0, CALLS_PER_ROUND]


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("metrics", build_vllm_page(started_at=2.0).encode()), ("models", ("m", "alias"))],
)
def test_template_is_relearned_after_a_restart_or_a_change_of_models(replica, attribute, value):
    async def change_template():
        async with run_cluster(a=replica.url) as (cluster, _):
            await wait_for_template(cluster, replica.template)
            replica.template = TOOLS_FIRST
            setattr(replica, attribute, value)
            await wait_for_template(cluster, TOOLS_FIRST)

    asyncio.run(change_template())


def test_template_is_kept_while_its_replica_is_down_and_relearned_afterwards(replica):
    async def interrupt_replica():
        async with run_cluster(a=replica.url) as (cluster, _):
            await wait_for_template(cluster, previous := replica.template)
            replica.template = TOOLS_FIRST
            cluster.endpoints["a"].mark_unreachable()
            assert cluster.templates.served_models["m"].template == previous.infer_rules()
            await wait_for_template(cluster, TOOLS_FIRST)

    asyncio.run(interrupt_replica())


def test_unavailable_tokenizer_is_retried_on_the_next_replica(stack, replica):
    replica.tokenize_status = 503
    fallback = stack.enter_context(run_template_replica(TOOLS_FIRST))

    async def learn_template():
        async with run_cluster(a=replica.url, b=fallback.url) as (cluster, _):
            await wait_for_template(cluster, TOOLS_FIRST)

    asyncio.run(learn_template())
    assert len(replica.tokenize_calls) == 1


@pytest.mark.parametrize("status", [400, 401, 404])
def test_rejected_probe_leaves_the_template_unknown(replica, status):
    replica.tokenize_status = status
    assert (fetch_template(replica), len(replica.tokenize_calls)) == (UNKNOWN_TEMPLATE, 1)


def test_oversized_response_leaves_the_template_unknown(replica):
    replica.template = FakeTemplate(("tools", "system") * 500)
    assert (fetch_template(replica), len(replica.tokenize_calls)) == (UNKNOWN_TEMPLATE, 1)


def test_probes_carry_the_api_key(replica):
    fetch_template(replica, "secret")
    assert {call.headers["Authorization"] for call in replica.tokenize_calls} == {"Bearer secret"}


def test_date_change_during_the_probes_is_inconclusive(replica):
    class DatedTemplate(FakeTemplate):
        def tokenize_request(self, body):
            return [len(replica.tokenize_calls) // 20, *super().tokenize_request(body)]

    replica.template = DatedTemplate()
    with pytest.raises(InconclusiveProbeError):
        fetch_template(replica)


@pytest.mark.parametrize("excludes_tools", [False, True])
def test_tool_choice_none_removes_the_tools_only_if_the_server_does(replica, excludes_tools):
    replica.excludes_tools = excludes_tools
    models, body = {None: ServedModel("m", fetch_template(replica))}, build_request(Api.CHAT, [])
    variants = body | {"tool_choice": "none"}, body | {"tools": None} if excludes_tools else body
    actual, expected = (parse_prompt(Api.CHAT, json.dumps(v).encode(), "", models).blocks for v in variants)
    assert actual.hashes == expected.hashes


def test_conversations_stay_on_their_replicas_when_reasoning_is_dropped(stack, start_router):
    """Each first user message is so short that its replica caches no more of the second turn than others."""
    replicas = [stack.enter_context(run_template_replica()) for _ in range(3)]
    router = start_router({"replicas": [replica.url for replica in replicas], "max_hold": 0})

    def send_turn(index, step_count):
        steps = build_steps(f"{index} one", 2, True) + build_steps(f"{index} two", 1, True)
        body = build_request(Api.CHAT, steps[:step_count], question=f"Task {index}") | {"model": "m"}
        return post(router.url + CHAT, body).headers["X-Router-Replica"]

    # The first turns are in flight together, so that they are spread over the replicas.
    barrier = threading.Barrier(9, timeout=TIMEOUT_S)
    for replica in replicas:
        replica.script = lambda call: (barrier.wait(), call.send_json())
    with ThreadPoolExecutor(9) as executor:
        owners = list(executor.map(send_turn, range(9), [0] * 9))
    assert len(set(owners)) > 1
    for replica in replicas:
        replica.reset()
    for step_count in range(1, 6):
        assert [send_turn(index, step_count) for index in range(9)] == owners, step_count


def test_parser_process_applies_the_same_template_and_aliases(stack, start_router):
    replica = stack.enter_context(run_template_replica(models=("m", "alias")))
    other = stack.enter_context(run_template_replica(models=("m", "alias")))
    router = start_router({"replicas": [replica.url, other.url]})
    first, second = (build_request(Api.CHAT, build_steps("one", count, False)) for count in (0, 1))
    owner = post(router.url + CHAT, first | {"model": "m"}).headers["X-Router-Replica"]
    compressed = gzip.compress(json.dumps(second | {"model": "alias"}).encode())
    headers = post(router.url + CHAT, compressed, {"Content-Encoding": "gzip"}).headers
    assert (headers["X-Router-Replica"], headers["X-Router-Reason"]) == (owner, "prefix")
