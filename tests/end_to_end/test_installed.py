"""Runs the demo and the router from an installed wheel, outside the repository."""

import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tomllib

import psutil
import pytest

from loadtests.support.processes import find_free_port, format_local_url, is_url_ok, run_process
from tests.support import ROOT
from tests.support.http_client import post

CHAT_REQUEST = {"model": "simulated", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def executable(request, tmp_path_factory):
    """The wheel's script in a new venv, which uses the current dependencies unless --wheel-python is set."""
    directory, python = tmp_path_factory.mktemp("installed"), request.config.getoption("--wheel-python")
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", directory, ROOT], check=True)
    subprocess.run([python or sys.executable, "-m", "venv", "--without-pip", directory / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "env/bin/python"]
    options = [] if python else ["--no-deps", "--no-index"]
    subprocess.run([*pip, "install", "--quiet", *options, *directory.glob("*.whl")], check=True)
    if not python:
        (site_packages,) = directory.glob("env/lib/*/site-packages")
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "env/bin/prefix-router"


def test_version_matches_pyproject(executable):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert subprocess.check_output([executable, "--version"], text=True) == f"prefix-router {version}\n"


def test_serve_routes_to_a_replica(executable, start_replicas, tmp_path):
    port = find_free_port()
    options = ["--replica", start_replicas().url, "--listen", f"127.0.0.1:{port}"]
    options += ["--admin-listen", f"127.0.0.1:{find_free_port()}"]
    url = format_local_url(port)

    with run_process(
        [executable, "serve", *options], is_ready=lambda: is_url_ok(f"{url}/ready"), cwd=tmp_path
    ):
        response = post(f"{url}/v1/chat/completions", CHAT_REQUEST)

    assert response.json()["choices"][0]["message"]["content"].startswith("[simulated]")


def test_demo_avoids_a_bound_port_reports_a_higher_hit_rate_and_serves_until_sigterm(
    executable, stack, tmp_path
):
    bound_port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    demo = stack.enter_context(
        run_process([executable, "demo", f"--port={bound_port}", "--admin-port=0"], cwd=tmp_path)
    )
    demo.wait_until(lambda: "Ctrl-C" in demo.read_output(), timeout_s=180)
    output, children = demo.read_output(), psutil.Process(demo.pid).children()

    round_robin_percent, prefix_percent = map(int, re.search(r"hit rate\D+(\d+)%\D+(\d+)%", output).groups())
    assert prefix_percent > round_robin_percent + 15
    assert f"port {bound_port} is in use" in output
    assert post(re.search(r"curl -i (\S+)", output)[1], CHAT_REQUEST).headers["X-Router-Replica"] in "abcd"

    demo.send_signal(signal.SIGTERM)
    assert demo.wait() == 0
    assert demo.read_output() == output
    assert [child.is_running() for child in children] == [False]


def test_sigint_during_demo_start_up_leaves_no_process_or_file(executable, stack, tmp_path):
    arguments = [executable, "demo", "--port=0", "--admin-port=0"]
    demo = stack.enter_context(run_process(arguments, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}))
    children = demo.wait_until(psutil.Process(demo.pid).children)

    os.killpg(demo.pid, signal.SIGINT)  # A terminal signals the whole group.

    assert demo.wait() == 0
    assert "Traceback" not in demo.read_output()
    assert not any(child.is_running() for child in children)
    assert not list(tmp_path.iterdir())
