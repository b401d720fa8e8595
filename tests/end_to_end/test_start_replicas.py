"""Tests replicas/start.py with a fake `vllm` executable."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from loadtests.support.processes import find_free_port, format_local_url, is_url_ok, run_process
from tests.support import ROOT

FAKE_VLLM_SCRIPT = """#!/bin/sh
echo "gpus=$CUDA_VISIBLE_DEVICES $*"
echo "host_ip=$VLLM_HOST_IP"
[ "$2" = missing ] && exit 3
exec "{python}" -m prefix_router replica --port "$6"
"""


@pytest.fixture
def run_start_script(stack, tmp_path):
    (tmp_path / "vllm").write_text(FAKE_VLLM_SCRIPT.format(python=sys.executable))
    (tmp_path / "vllm").chmod(0o755)

    def run_start_script(*arguments, gpus):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": gpus}
        command = [sys.executable, ROOT / "replicas/start.py", *arguments]
        return stack.enter_context(run_process(command, env=env, cwd=tmp_path))

    return run_start_script


def find_consecutive_free_ports():
    while True:
        port = find_free_port()
        try:
            socket.create_server(("127.0.0.1", port + 1)).close()
        except OSError, OverflowError:
            continue
        return port, port + 1


def test_assigns_gpus_to_each_replica_and_stops_all_on_sigterm(run_start_script, tmp_path):
    ports = find_consecutive_free_ports()
    process = run_start_script(
        "org/model",
        "--port",
        ports[0],
        "-tp",
        2,
        "--max-model-len",
        4096,
        "--no-cpu-tier",
        "--kv-events=off",
        gpus="4,5,6,7",
    )
    process.wait_until(lambda: "prefix-router serve" in process.read_output())

    for port, gpus in zip(ports, ["4,5", "6,7"], strict=True):
        assert f"--replica {format_local_url(port)}" in process.read_output()
        assert (tmp_path / f"logs/vllm-{port}.log").read_text().splitlines()[0] == (
            f"gpus={gpus} serve org/model --host 127.0.0.1 --port {port} --enable-prefix-caching "
            "--enable-prompt-tokens-details --shutdown-timeout=600 "
            "--tensor-parallel-size 2 --max-model-len 4096"
        )
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0
    assert not any(is_url_ok(f"{format_local_url(port)}/health") for port in ports)


@pytest.mark.parametrize(("model", "gpus", "cause"), [("missing", "0", "status 3"), ("any", "", "--cpu 2")])
def test_start_up_failure_exits_with_its_cause(run_start_script, model, gpus, cause):
    process = run_start_script(model, "--port", find_free_port(), gpus=gpus)
    assert process.wait() == 1
    assert cause in process.read_output()


@pytest.fixture
def start_one_replica(run_start_script, tmp_path):
    """Returns the script's process, and the log of its fake vLLM."""

    def start_replica(*arguments):
        port = find_free_port()
        process = run_start_script("org/model", "--port", port, *arguments, gpus="0")
        process.wait_until(lambda: "prefix-router serve" in process.read_output())
        return process, (tmp_path / f"logs/vllm-{port}.log").read_text()

    return start_replica


def parse_events_config(log):
    return json.JSONDecoder().raw_decode(log.partition("--kv-events-config=")[2])[0]


def test_event_sockets_are_in_a_private_directory_that_is_removed_on_exit(start_one_replica):
    process, log = start_one_replica()
    config = parse_events_config(log)
    live, replay = (Path(config[key].removeprefix("ipc://")) for key in ("endpoint", "replay_endpoint"))
    assert config["enable_kv_cache_events"] and live != replay and live.parent == replay.parent
    assert live.parent.stat().st_mode & 0o777 == 0o700

    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0 and not live.parent.exists()


def test_tcp_events_bind_only_the_replicas_host(start_one_replica):
    _, log = start_one_replica("--kv-events=tcp")
    config = parse_events_config(log)
    assert config["endpoint"] == config["replay_endpoint"] == "tcp://*:0" and "host_ip=127.0.0.1" in log


def test_tcp_events_on_all_interfaces_are_rejected(run_start_script):
    process = run_start_script("any", "--kv-events=tcp", "--host=0.0.0.0", gpus="0")
    assert process.wait() == 1 and "names one interface" in process.read_output()


@pytest.mark.parametrize("arguments", [["--kv_events_config", "{}"], ["-dp", "2"]])
def test_default_events_yield_to_vllm_flags(start_one_replica, arguments):
    _, log = start_one_replica(*arguments)
    assert "--kv-events-config" not in log and " ".join(arguments) in log
