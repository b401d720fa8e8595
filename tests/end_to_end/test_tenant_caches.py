"""Two tenants send the same prompt to one replica, which is real if `--replica=URL` is given."""

import uuid

import pytest

from loadtests.support.servers import run_router
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.sdks import APIS, assert_continues


@pytest.fixture(scope="module")
def router(replica_urls, tmp_path_factory):
    tenants = {name: {"api_keys": [f"{name}-key"]} for name in ("acme", "zen")}
    config = {"replicas": replica_urls[:1], "tenants": tenants, "salt_secret": uuid.uuid4().hex}
    with run_router(config, tmp_path_factory.mktemp("router")) as router:
        yield router


@pytest.mark.parametrize("api", APIS)
def test_second_tenant_gets_no_cached_tokens(router, create_client, api):
    acme, zen = create_client(router.url, key="acme-key"), create_client(router.url, key="zen-key")
    prompt = api, generate_prose(api, 3000), [{"role": "user", "content": "Why?"}]
    first, repeated, other_tenant = acme.send_turn(*prompt), acme.send_turn(*prompt), zen.send_turn(*prompt)
    print(f"{api}: acme {repeated}, zen {other_tenant}")
    assert_continues(first, repeated)
    assert other_tenant.cached_tokens == 0
