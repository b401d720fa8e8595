import json
import tempfile

import pytest
import yaml
import zmq
from typer.testing import CliRunner

from loadtests.support.processes import find_free_port, format_local_url
from prefix_router.cli.main import app
from tests.support.fake_engine import build_vllm_page


@pytest.fixture
def run_check(tmp_path):
    def invoke_cli(**config):
        (path := tmp_path / "router.yaml").write_text(yaml.safe_dump(config))
        result = CliRunner().invoke(app, ["check", "--config", str(path)], catch_exceptions=False)
        return result.exit_code, result.output

    return invoke_cli


def test_healthy_cluster_passes_and_an_invalid_api_key_fails(run_check, start_replicas, start_redis):
    replica = {"url": start_replicas(1, "--api-key=valid-key").url, "api_key": "valid-key"}
    exit_code, output = run_check(replicas=[replica], api_keys=["k"], redis=start_redis().url)
    statuses = [line.split()[0] for line in output.splitlines() if not line.startswith("note")]
    assert (exit_code, statuses) == (0, ["ok"] * 3)
    assert "prefix caching on" in output

    exit_code, output = run_check(replicas=[replica | {"api_key": "invalid-key"}])
    assert exit_code == 1 and "It refuses its api_key" in output and "invalid-key" not in output


@pytest.mark.parametrize(
    ("pages", "expected_exit_code", "expected_message"),
    [
        ({"/metrics": build_vllm_page().replace("True", "False")}, 1, "--enable-prefix-caching"),
        ({"/v1/models": None}, 1, "It has no /v1/models"),
        ({}, 0, "--enable-prompt-tokens-details"),
        ({"/metrics": build_vllm_page(ranks=2)}, 0, "2 data-parallel ranks; cache of 100,000 tokens each"),
        ({"/health": None}, 0, "It has no /health"),
        ({"/metrics": None}, 0, "It has no metrics"),
        (
            {"/metrics": None, "/v1/models": '{"data": [{"id": "m", "owned_by": "sglang"}]}'},
            0,
            "--enable-metrics",
        ),
        ({"/v1/models": r'{"data": [{"id": "m\u001b[2J"}]}'}, 0, "m?[2J"),
    ],
)
def test_missing_replica_capability_is_reported(
    run_check, engines, pages, expected_exit_code, expected_message
):
    engines["a"].pages |= pages
    exit_code, output = run_check(replicas=[engines["a"].url])
    assert exit_code == expected_exit_code and expected_message in output


def test_unreachable_replica_and_redis_fail(run_check):
    exit_code, output = run_check(
        replicas=[format_local_url(find_free_port())], redis=f"redis://:s3cr3t@127.0.0.1:{find_free_port()}"
    )
    assert exit_code == 1 and "Cannot be reached: connection refused" in output
    assert "FAIL  Redis" in output and "s3cr3t" not in output


def test_invalid_file_fails_with_the_line_number(run_check):
    exit_code, output = run_check(replica=["gpu:1"])
    assert exit_code == 1 and "line 1: unknown setting `replica`. Did you mean `replicas`?" in output


@pytest.fixture
def bind_zmq_socket():
    """Binds a socket on loopback or in a temporary directory, and returns its endpoint."""
    context, sockets = zmq.Context(), []
    with tempfile.TemporaryDirectory() as directory:

        def bind_socket(transport, socket_type=zmq.PUB):
            sockets.append(socket := context.socket(socket_type))
            socket.bind("tcp://127.0.0.1:0" if transport == "tcp" else f"ipc://{directory}/{len(sockets)}")
            return socket.last_endpoint.decode().replace("127.0.0.1", "*")

        yield bind_socket
        context.destroy(linger=0)


@pytest.fixture
def check_event_sources(run_check, engines):
    def check_sources(*endpoint_pairs):
        sources = [{"endpoint": live, "replay_endpoint": replay} for live, replay in endpoint_pairs]
        engines["a"].pages["/kv_event_sources"] = json.dumps(dict(enumerate(sources)))
        exit_code, output = run_check(replicas=[engines["a"].url])
        assert exit_code == 0
        return output

    return check_sources


def test_missing_tier_and_events_are_notes_with_the_flags(run_check, engines):
    exit_code, output = run_check(replicas=[engines["a"].url])
    tier_note, events_note = [line for line in output.splitlines() if line.startswith("note  ")]
    assert exit_code == 0
    assert "--kv-offloading-size GIB" in tier_note and "docs/benchmarks.md" in tier_note
    assert json.loads(events_note.split("'")[1])["enable_kv_cache_events"] is True


def test_other_engines_get_no_vllm_notes(run_check, engines):
    engines["a"].pages["/metrics"] = "\nsglang:max_total_num_tokens 1000"
    _, output = run_check(replicas=[engines["a"].url])
    assert "cache of 1,000 tokens" in output and "note" not in output.split()


@pytest.mark.parametrize(("cpu_tokens", "is_too_small"), [(50_000, True), (100_000, True), (300_000, False)])
def test_cpu_tier_size_is_compared_with_the_gpu_cache(run_check, engines, cpu_tokens, is_too_small):
    labels = f'cpu_kv_cache_size_tokens="{cpu_tokens}",engine="0"'
    engines["a"].pages["/metrics"] += f"\nvllm:kv_offload_config_info{{{labels}}} 1.0"
    exit_code, output = run_check(replicas=[engines["a"].url])
    assert exit_code == 0 and f"CPU tier of {cpu_tokens:,} tokens" in output
    assert ("too small to help" in output, "--kv-offloading-size" in output) == (is_too_small, is_too_small)


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_reachable_events_are_reported_with_their_replay(check_event_sources, bind_zmq_socket, transport):
    live, replay = bind_zmq_socket(transport), bind_zmq_socket(transport, zmq.ROUTER)
    output = check_event_sources((live, replay))
    assert "; KV events with replay" in output and "--kv-events-config" not in output

    output = check_event_sources((live, None))
    assert "; KV events without replay" in output and "Replay of its KV events is off" in output

    output = check_event_sources((live, f"tcp://*:{find_free_port()}"))
    assert "Replay of its KV events cannot be reached" in output


def test_one_unreachable_rank_is_reported_by_the_replicas_own_host(check_event_sources, bind_zmq_socket):
    port = find_free_port()
    output = check_event_sources((bind_zmq_socket("tcp"), None), (f"tcp://127.0.0.2:{port}", None))
    assert f"connecting to tcp://127.0.0.1:{port} failed with ConnectionRefusedError" in output


def test_unsupported_event_transport_is_reported(check_event_sources):
    assert "inproc://events is neither a TCP port nor" in check_event_sources(("inproc://events", None))


def test_unreadable_event_sources_are_not_reported_as_absent(run_check, engines):
    engines["a"].pages["/kv_event_sources"] = ""
    engines["a"].page_statuses["/kv_event_sources"] = 401
    exit_code, output = run_check(replicas=[engines["a"].url])
    assert exit_code == 0 and "/kv_event_sources cannot be read (status 401)" in output
