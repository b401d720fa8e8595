"""A router process in front of simulated replicas that publish KV events."""

import json
from contextlib import suppress

import psutil
import zmq

from loadtests.support.processes import wait_until
from prefix_router.cluster.kv_events.replica_events import MAX_UNREPORTED_PROMPTS
from prefix_router.cluster.kv_events.subscriber_process import CHILD_MODULE
from prefix_router.protocol.kv_event_batch import parse_batch
from prefix_router.protocol.session_id import format_session_id, parse_session_id
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.admin_client import wait_for_status
from tests.support.fake_engine import build_vllm_page
from tests.support.http_client import get, post
from tests.support.kv_events import ScriptedPublisher


def send_prompt(url, prompt, headers=None, **fields):
    response = post(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": 2, **fields}, headers)
    assert response.status == 200, response.body
    return response


def list_subscribers(router):
    subscribers = []
    for child in psutil.Process(router.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            subscribers += [child] if CHILD_MODULE in child.cmdline() else []
    return subscribers


def wait_for_state(router, state, count=1):
    router.process.wait_until(lambda: router.process.read_output().count(f" are {state}") >= count, state)


def list_session_ids(replica_url):
    """From the replica's replay socket."""
    endpoint = get(f"{replica_url}/kv_event_sources").json()["0"]["replay_endpoint"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(endpoint)
        socket.send_multipart([b"", bytes(8)])
        batches = map(parse_batch, iter(lambda: socket.recv_multipart()[-1], b""))
        return list(dict.fromkeys(event.session_id for events in batches for event in events))


def test_a_restarted_router_keeps_conversations_on_their_replicas(start_replicas, start_fast_router):
    urls = start_replicas(4, "--kv-events").urls
    router = start_fast_router(urls, policy="round_robin")
    wait_for_state(router, "live", 4)
    prompts = [generate_prose(str(index), 3000) for index in range(24)]
    replicas = [send_prompt(router.url, prompt).headers["X-Router-Replica"] for prompt in prompts]
    assert len(set(replicas)) == 4
    (subscriber,) = list_subscribers(router)
    router.process.kill()
    wait_until(lambda: not subscriber.is_running() or subscriber.status() == psutil.STATUS_ZOMBIE)

    router = start_fast_router(urls)
    wait_for_state(router, "live", 4)
    responses = [send_prompt(router.url, prompt + generate_prose("next", 500)) for prompt in prompts]
    assert [response.headers["X-Router-Replica"] for response in responses] == replicas
    assert {response.headers["X-Router-Reason"] for response in responses} == {"prefix"}


def test_an_eviction_by_other_traffic_is_known(start_replicas, start_fast_router):
    url = start_replicas(1, "--kv-events", "--cache-tokens=8192").url
    router = start_fast_router([url])
    wait_for_state(router, "live")
    seeds = map(str, range(10_000))

    def is_eviction_known():  # Repeated, since the events take a moment to arrive.
        prompt = generate_prose(next(seeds), 8000)
        send_prompt(router.url, prompt)
        for _ in range(8):
            send_prompt(url, generate_prose(next(seeds), 8000))
        get(f"{url}/metrics")
        return send_prompt(router.url, prompt + "And then?" * 20).headers["X-Router-Reason"] != "prefix"

    wait_until(is_eviction_known)


def test_the_router_replaces_the_session_header_and_drops_an_imitation(start_replicas, start_fast_router):
    url = start_replicas(1, "--kv-events", "--block-size=4").url
    router, imitation = start_fast_router([url]), format_session_id([1, 2], 512, 3, 4)
    wait_for_state(router, "live")
    send_prompt(router.url, generate_prose("a", 1024), {"X-Session-ID": imitation})
    send_prompt(router.url, generate_prose("b", 1024), session_id="from-the-body")
    send_prompt(router.url, "Too short for a router block", {"X-Session-ID": "from-the-client"})
    send_prompt(router.url, "Likewise, with a reserved ID", {"X-Session-ID": imitation})
    router_id, *other_ids = list_session_ids(url)
    assert parse_session_id(router_id).size == 1024
    assert other_ids == ["from-the-body", "from-the-client", None]


def test_without_events_there_is_no_subscriber(start_replicas, start_fast_router):
    router = start_fast_router([start_replicas(1).url])
    send_prompt(router.url, generate_prose("a", 1024))
    assert not list_subscribers(router)


def test_events_resume_after_the_subscriber_or_the_replica_dies(start_replicas, start_fast_router):
    replica = start_replicas(1, "--kv-events")
    router = start_fast_router([replica.url])
    wait_for_state(router, "live")
    list_subscribers(router)[0].kill()
    wait_for_state(router, "stale")
    send_prompt(router.url, generate_prose("a", 1024))
    wait_for_state(router, "live", 2)

    replica.process.kill()
    wait_for_state(router, "stale", 2)
    replica = start_replicas(1, "--kv-events", ports=replica.ports)  # Its event sockets get new ports.
    wait_for_state(router, "live", 3)

    replica.process.kill()
    start_replicas(1, ports=replica.ports)
    wait_for_state(router, "off")
    wait_until(lambda: not list_subscribers(router))


def test_a_publisher_that_reports_nothing_becomes_stale(start_replicas, start_fast_router):
    router = start_fast_router([start_replicas(1, "--kv-events", "--no-prefix-caching").url])
    wait_for_state(router, "live")
    for index in range(MAX_UNREPORTED_PROMPTS):
        send_prompt(router.url, generate_prose(str(index), 5000))
    wait_for_state(router, "stale")


def test_each_rank_has_its_own_subscription(engines, start_fast_router, stack):
    context, server = zmq.Context(), engines["a"]
    stack.callback(context.destroy, linger=0)
    publishers = [ScriptedPublisher(context, has_replay=False) for _ in range(2)]
    # Each is listed with a wildcard host, as vLLM does. Rank 2 has no publisher.
    endpoints = [publisher.source.endpoint.replace("127.0.0.1", "*") for publisher in publishers]
    sources = {rank: {"endpoint": endpoint} for rank, endpoint in enumerate(endpoints)}
    server.pages |= {"/metrics": build_vllm_page(ranks=3), "/kv_event_sources": json.dumps(sources)}
    router = start_fast_router([{"url": server.url, "name": "a"}])
    for publisher in publishers:
        wait_until(publisher.has_new_subscriber)
    wait_for_status(router, lambda s: [r["kv_events"] for r in s["replicas"]] == ["live", "live", "off"])
    publishers[0].publish_socket.close(linger=0)
    wait_for_status(router, lambda s: [r["kv_events"] for r in s["replicas"]] == ["stale", "live", "off"])
