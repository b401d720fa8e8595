import asyncio
from collections import Counter
from random import Random

import msgspec
import pytest
import zmq

from loadtests.support.processes import run_simulated_replicas, wait_until
from prefix_router.mock_engine.event_publisher import open_publisher
from prefix_router.simulation.engine import Engine, Sequence
from prefix_router.simulation.profile import EngineProfile
from tests.support.http_client import get, get_metric, post

BLOCK_TOKENS, GPU_BLOCKS, CPU_BLOCKS = 4, 16, 40
SIZE_FLAGS = (
    f"--block-size={BLOCK_TOKENS}",
    f"--cache-tokens={GPU_BLOCKS * BLOCK_TOKENS}",
    f"--cpu-cache-tokens={CPU_BLOCKS * BLOCK_TOKENS}",
)
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def url():
    with run_simulated_replicas(1, "--speed=50", "--kv-events", "--lora=tuned", *SIZE_FLAGS) as replicas:
        yield replicas.url


def get_source(url):
    return get(f"{url}/kv_event_sources").json()["0"]


def replay_batches(source, start=0):
    """Returns each batch's events, by sequence number."""
    batches = {}
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo, dealer.linger = TIMEOUT_MS, 0
        dealer.connect(source["replay_endpoint"])
        dealer.send_multipart([b"", start.to_bytes(8)])
        while (frames := dealer.recv_multipart())[2] != b"\xff" * 8:
            batches[int.from_bytes(frames[2])] = msgspec.msgpack.decode(frames[3])[1]
    return batches


def replay_events(url, start=0):
    return [event for events in replay_batches(get_source(url), start).values() for event in events]


def collect_stores(url, body, path="/v1/completions", session_id=None):
    """Sends one request, and returns its BlockStored events."""
    start = len(replay_batches(get_source(url)))
    headers = {"X-Session-ID": session_id} if session_id else {}
    assert post(url + path, {"max_tokens": 1, **body}, headers=headers).status == 200
    return [event for event in replay_events(url, start) if event["type"] == "BlockStored"]


def test_prompt_blocks_are_announced_for_both_media_and_generated_blocks_for_the_gpu(url):
    body = {"prompt": list(range(10)), "max_tokens": 4, "cache_salt": "salt", "model": "tuned"}
    prompt_event, *cpu_events, output_event = collect_stores(url, body, session_id="session")
    hashes = prompt_event.pop("block_hashes")
    assert prompt_event == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": list(range(8)),
        "block_size": BLOCK_TOKENS,
        "lora_id": 1,
        "medium": "GPU",
        "lora_name": "tuned",
        "extra_keys": [["tuned", "salt"], ["tuned"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "session_id": "session",
    }
    assert [(event["medium"], event["block_hashes"], event["token_ids"]) for event in cpu_events] == [
        ("CPU", [block_hash], []) for block_hash in hashes
    ]
    assert (output_event["parent_block_hash"], output_event["session_id"]) == (hashes[-1], "session")


@pytest.mark.parametrize(("path", "expected"), [("/v1/chat/completions", "body"), ("/v1/messages", "header")])
def test_the_body_session_id_overrides_the_header_except_on_messages(url, path, expected):
    body = {"messages": [{"role": "user", "content": path * 2}], "session_id": "body"}
    assert collect_stores(url, body, path, "header")[0]["session_id"] == expected


def test_a_hit_is_announced_only_in_full_report_mode(url):
    body = {"prompt": [7] * 9}
    first_event = collect_stores(url, body)[0]
    assert collect_stores(url, body) == []
    assert collect_stores(url, {**body, "vllm_xargs": {"kv_cache_report_mode": "full"}}) == [first_event]


def test_a_subscriber_receives_the_batches_that_replay_returns(url):
    source, rng = get_source(url), Random(0)
    assert source["endpoint"].startswith("tcp://127.0.0.1:")
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.linger = 0
        subscriber.subscribe(b"")
        subscriber.connect(source["endpoint"])
        wait_until(lambda: collect_stores(url, {"prompt": list(rng.randbytes(9))}) and subscriber.poll(50))
        topic, number_frame, payload = subscriber.recv_multipart()
    _, events, rank = msgspec.msgpack.decode(payload)
    assert (topic, events, rank) == (b"", replay_batches(source)[int.from_bytes(number_frame)], 0)


def test_the_events_predict_cached_tokens_while_both_tiers_evict(url):
    rng = Random(1)
    prompts, hashes_by_index = [list(rng.randbytes(5 * BLOCK_TOKENS + 1)) for _ in range(12)], {}
    for index in rng.choices(range(len(prompts)), k=60):
        copies = Counter()
        for event in replay_events(url):
            for block_hash in event["block_hashes"]:
                copies[event["medium"], block_hash] += 1 if event["type"] == "BlockStored" else -1
            if event.get("session_id") == str(index):
                hashes_by_index.setdefault(index, event["block_hashes"])
        hashes, hit_count = hashes_by_index.get(index, []), 0
        for medium in ("GPU", "CPU"):
            while hit_count < len(hashes) and copies[medium, hashes[hit_count]] > 0:
                hit_count += 1
        body = {"prompt": prompts[index], "max_tokens": 1, "session_id": str(index)}
        usage = post(f"{url}/v1/completions", body).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == hit_count * BLOCK_TOKENS
    assert {event["medium"] for event in replay_events(url) if event["type"] == "BlockRemoved"} == {
        "GPU",
        "CPU",
    }
    assert get_metric(url, "vllm:external_prefix_cache_hits_total") > 0


def test_any_engine_can_publish_and_the_replay_buffer_is_bounded():
    async def publish_and_replay():
        async with open_publisher("localhost", BLOCK_TOKENS, buffer_steps=2) as publisher:
            engine = Engine(EngineProfile(block_tokens=BLOCK_TOKENS), publisher.collector)
            for block_hash in range(5):
                engine.add_sequence(Sequence([block_hash], BLOCK_TOKENS, 1))
                engine.step()
                publisher.publish_batch()
            return await asyncio.to_thread(replay_batches, publisher.describe_sources()["0"])

    batches = asyncio.run(publish_and_replay())
    assert {number: events[0]["block_hashes"] for number, events in batches.items()} == {3: [3], 4: [4]}


def test_a_replica_without_the_flag_lists_no_source():
    with run_simulated_replicas(1) as replicas:
        assert get(f"{replicas.url}/kv_event_sources").json() == {}
