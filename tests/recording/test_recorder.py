"""A real router records, and `simulate` replays what it wrote."""

import json
import re
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loadtests.support.processes import run_simulated_replicas
from prefix_router.cli.main import app
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.recording_reader import read_recording
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.http_client import get_metric, post
from tests.support.sdks import APIS, SdkClient

SECRET = "s" * 32


@pytest.fixture(scope="module")
def replica_url():
    with run_simulated_replicas(1, "--speed=20") as replicas:
        yield replicas.url


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "traffic"


def read_lines(directory, line_type):
    complete_lines = [
        line for file in sorted(directory.glob("*")) for line in file.read_text().split("\n")[:-1]
    ]
    return [line for line in map(json.loads, complete_lines) if line["type"] == line_type]


def wait_for_requests(router, directory, count):
    router.process.wait_until(lambda: len(read_lines(directory, "request")) >= count, "the recording")
    return sorted(read_lines(directory, "request"), key=lambda line: line["at"])


def post_chat(router, text, headers=None, **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 40, **fields}
    return post(f"{router.url}/v1/chat/completions", body, headers)


def test_recording_has_lengths_times_and_hashes_but_no_text(replica_url, start_router, directory):
    router = start_router({"replicas": [replica_url], "record": "traffic", "api_keys": ["client-key"]})
    with closing(SdkClient(router.url, "simulated", key="client-key")) as client:
        turns = [client.send_turn(api, "marmalade " * 90, [{"role": "user", "content": api}]) for api in APIS]
    post_chat(router, "unserved", {"x-api-key": "client-key"}, model="another")
    post_chat(router, "marmalade " * 90, {"x-api-key": "client-key", "x-session-id": "walrus"}, stream=True)

    *unstreamed, streamed = wait_for_requests(router, directory, len(APIS) + 1)

    assert [(r["prompt_tokens"], r["cached_tokens"]) for r in unstreamed] == [
        (turn.prompt_tokens, turn.cached_tokens) for turn in turns
    ]
    assert "prompt_tokens" not in streamed and streamed["reply_tokens"] == pytest.approx(40, rel=0.5)
    assert 0 <= streamed["held_s"] <= streamed["first_token_s"] <= streamed["end_s"]
    assert {key for r in (*unstreamed, streamed) for key in r if isinstance(r[key], str)} == {
        "type",
        "hashes",
    }
    (file,) = directory.iterdir()
    assert not re.search(r"marmalade|walrus|client-key|simulated|127\.0", file.read_text())
    assert json.loads(file.read_text().splitlines()[0])["version"] == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, file)] == [0o700, 0o600]


def test_a_replay_has_the_recorded_cpu_tier_and_its_hits(start_replicas, start_router, directory):
    replica = start_replicas(1, "--cache-tokens=4096", "--cpu-cache-tokens=65536")
    router = start_router({"replicas": [replica.url], "record": "traffic"})
    prompts = [generate_prose(str(index), 8000) for index in range(4)]  # Together twice the GPU cache.

    def send_prompts_and_check_fleet():
        for prompt in prompts:
            post_chat(router, prompt, max_tokens=1)
        fleets = read_lines(directory, "fleet")
        return fleets and any(replica["load_token_s"] for replica in fleets[-1]["replicas"])

    router.process.wait_until(send_prompts_and_check_fleet, "a recorded load time")
    router.process.stop()

    profile, default = read_recording(directory).profile, EngineProfile()
    assert (profile.cpu_cache_tokens, profile.kv_bytes_per_token) == (65_536, default.kv_bytes_per_token)
    assert profile.load_token_s == pytest.approx(default.load_token_s / 20)
    arguments = ["simulate", str(directory), "--cpu-cache-tokens=0,65536", "--speed=100", "--json=-"]
    without_tier, with_tier = json.loads(CliRunner().invoke(app, arguments).stdout)["outcomes"]
    assert without_tier["score"]["hit_rate"] + 0.2 < with_tier["score"]["hit_rate"]


def test_hashes_match_only_under_the_same_secret(replica_url, start_router, tmp_path):
    hashes = []
    for index, secret in enumerate([{}, {}, {"salt_secret": SECRET}, {"salt_secret": SECRET}]):
        router = start_router({"replicas": [replica_url], "record": f"traffic{index}", **secret})
        post_chat(router, generate_prose("", 1000))
        router.process.stop()  # Shutdown flushes the pending lines.
        (line,) = read_lines(tmp_path / f"traffic{index}", "request")
        hashes.append(line["hashes"])

    assert hashes[2] == hashes[3] and len(set(hashes)) == 3


def test_workers_share_a_directory_and_a_hash_key(replica_url, start_router, start_redis, directory):
    router = start_router(
        {"replicas": [replica_url], "record": "traffic", "workers": 2, "redis": start_redis().url}
    )
    statuses = []

    def send_batch_and_check_files():
        with ThreadPoolExecutor(4) as clients:
            statuses.extend(
                clients.map(lambda _: post_chat(router, generate_prose("", 1000)).status, range(4))
            )
        return len(list(directory.glob("*"))) == 2

    router.process.wait_until(send_batch_and_check_files)

    requests = wait_for_requests(router, directory, statuses.count(200))
    assert len(requests) == statuses.count(200) and len({request["hashes"] for request in requests}) == 1


def test_oldest_files_are_deleted_and_the_rest_can_be_replayed(replica_url, start_router, directory):
    directory.mkdir()
    sample = Path(__file__).with_name("recording-v1.jsonl").read_bytes()
    for index in range(2_000_000 // len(sample)):
        (directory / f"traffic-20270101T000000Z-{index:08}.jsonl").write_bytes(sample)
    router = start_router({"replicas": [replica_url], "record": "traffic", "record_max_mb": 1})

    post_chat(router, generate_prose("", 1000))
    router.process.stop()

    assert len(read_lines(directory, "request")) % 30 == 1  # Each copy of the sample has 30.
    assert 950_000 < sum(file.stat().st_size for file in directory.iterdir()) <= 1_000_000
    assert len(read_recording(directory).trace.entries) == len(read_lines(directory, "request"))


def test_write_failure_fails_no_request_and_is_counted_as_lost(replica_url, start_router, directory):
    router = start_router({"replicas": [replica_url]})
    router.update_config(record="traffic")
    router.process.wait_until(lambda: "Recording traffic in" in router.process.read_output())
    directory.write_text("A file at the directory's path.")

    assert post_chat(router, generate_prose("lost", 1000)).status == 200
    router.process.wait_until(lambda: "Cannot record" in router.process.read_output())
    directory.unlink()
    post_chat(router, generate_prose("kept", 1000))

    assert len(wait_for_requests(router, directory, 1)) == 1
    assert sum(line["lost"] for line in read_lines(directory, "fleet")) == 1


@pytest.mark.parametrize("cache_tokens", [100_000, 9_000], ids=["no eviction", "eviction"])
def test_replay_reproduces_the_hit_rate_of_the_replica(start_replicas, start_router, directory, cache_tokens):
    replica = start_replicas(1, f"--cache-tokens={cache_tokens}")
    router = start_router({"replicas": replica.urls, "record": "traffic", "policy": "round_robin"})
    conversations = [
        [{"role": "system", "content": generate_prose(str(index % 2), 2000)}] for index in range(8)
    ]
    for turn in range(40):
        messages = conversations[turn * turn % 11 % 8]
        messages.append({"role": "user", "content": generate_prose(str(turn), 1200)})
        response = post(f"{router.url}/v1/chat/completions", {"messages": messages, "max_tokens": 150})
        messages.append(response.json()["choices"][0]["message"])
    wait_for_requests(router, directory, 40)

    # At this load the replayed requests do not overlap, like the recorded ones.
    result = CliRunner().invoke(
        app, ["simulate", str(directory), "--policy=round_robin", "--load=0.01", "--json=-"]
    )

    (outcome,) = json.loads(result.stdout)["outcomes"]
    hits, queries = (
        get_metric(replica.url, f"vllm:prefix_cache_{name}_total") for name in ("hits", "queries")
    )
    assert (outcome["replicas"], outcome["score"]["requests"]) == (1, 40)
    assert outcome["score"]["hit_rate"] == pytest.approx(hits / queries, abs=0.01)
    assert (outcome["score"]["hit_rate"] < outcome["score"]["best_hit_rate"]) == (cache_tokens < 100_000)
