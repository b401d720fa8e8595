"""Fixtures that start real processes and stop them when the test ends.

A process takes almost 1 s to start. To share one across a module, enter the context managers
that these fixtures wrap from a fixture of that scope.
"""

import sys
from contextlib import ExitStack

import pytest

from loadtests.support.processes import run_simulated_replicas
from loadtests.support.servers import run_redis, run_router
from tests.support.fake_engine import run_fake_engine


def pytest_addoption(parser):
    parser.addoption(
        "--replica",
        action="append",
        default=[],
        metavar="URL",
        help="Run the engine-independent tests against this replica, not simulated ones. Repeatable.",
    )
    parser.addoption(
        "--wheel-python",
        metavar="EXECUTABLE",
        help="Install the wheel and its dependencies for this interpreter in the tests of the built wheel.",
    )


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_replicas(stack):
    """`start_replicas(2, "--speed=1")`: simulated replicas in one process, by default at 20x real time."""

    def start_process(count=1, *options, ports=()):
        return stack.enter_context(run_simulated_replicas(count, "--speed=20", *options, ports=ports))

    return start_process


@pytest.fixture
def start_router(stack, tmp_path):
    """`start_router({"replicas": urls})`: `prefix-router serve` with that config."""
    return lambda config, **options: stack.enter_context(run_router(config, tmp_path, **options))


@pytest.fixture
def start_redis(stack, tmp_path):
    """`start_redis(*options, port=None)`: a real redis-server."""
    return lambda *options, port=None: stack.enter_context(run_redis(tmp_path, *options, port=port))


@pytest.fixture
def engines(stack):
    return {name: stack.enter_context(run_fake_engine()) for name in "ab"}


@pytest.fixture
def replica_entries(engines):
    return [{"url": server.url, "name": name} for name, server in engines.items()]


@pytest.fixture
def dns_addresses_path(tmp_path):
    return tmp_path / "addresses"


@pytest.fixture
def start_fast_router(stack, tmp_path, dns_addresses_path):
    """`start_fast_router(replicas, **settings)`: a router with short intervals. It must log no traceback."""
    program = [sys.executable, "-m", "tests.support.short_intervals", dns_addresses_path]
    routers = []

    def start_process(replicas, env=None, ready_path="/ready", **settings):
        config = {"replicas": replicas, **settings}
        process = run_router(config, tmp_path, env=env, ready_path=ready_path, program=program)
        routers.append(router := router_stack.enter_context(process))
        router_stack.callback(router.process.kill)
        return router

    with ExitStack() as router_stack:
        yield start_process
        for router in routers:
            assert "Traceback" not in router.process.read_output()
