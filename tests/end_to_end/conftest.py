"""Fixtures for replicas, which are simulated unless `--replica=URL` is given, and a router for them."""

from contextlib import closing

import pytest

from loadtests.support.processes import run_simulated_replicas
from loadtests.support.servers import run_router
from prefix_router.config.addresses import parse_base_url
from tests.support.fake_host import FakeHost
from tests.support.http_client import get
from tests.support.sdks import SdkClient


@pytest.fixture(scope="module")
def replica_urls(request):
    """A test module can set REPLICA_SPEED to override the speed of simulated replicas."""
    if real_urls := request.config.getoption("--replica"):
        yield [parse_base_url(url) for url in real_urls]
    else:
        with run_simulated_replicas(4, f"--speed={getattr(request.module, 'REPLICA_SPEED', 10)}") as replicas:
            yield replicas.urls


@pytest.fixture(scope="module")
def model(replica_urls):
    return get(f"{replica_urls[0]}/v1/models").json()["data"][0]["id"]


@pytest.fixture(scope="module")
def router(replica_urls, tmp_path_factory):
    with run_router({"replicas": replica_urls}, tmp_path_factory.mktemp("router")) as router:
        yield router


@pytest.fixture
def fake_host(tmp_path):
    return FakeHost(tmp_path)


@pytest.fixture
def create_client(stack, model):
    return lambda url, **options: stack.enter_context(closing(SdkClient(url, model, **options)))
