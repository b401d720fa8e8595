"""Tests that must pass with any replicas, which are simulated unless `--replica=URL` is given.

Real replicas need --enable-prompt-tokens-details, no API key and no other traffic.
"""

import secrets
from itertools import pairwise

import pytest

from loadtests.compare_policies import SCENARIOS, measure_policy
from loadtests.support.servers import run_router
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.sdks import APIS, assert_continues

QUESTIONS = ["Which word comes most often?", "Name a colour.", "Count to five."]


@pytest.fixture(scope="module")
def tenant_router(replica_urls, tmp_path_factory):
    # With one replica, only the cache salt can isolate the tenants.
    tenants = {name: {"api_keys": [f"{name}-key"]} for name in ("first", "second")}
    config = {"replicas": replica_urls[:1], "tenants": tenants, "salt_secret": secrets.token_hex(32)}
    with run_router(config, tmp_path_factory.mktemp("tenants")) as router:
        yield router


@pytest.mark.parametrize("stream", [False, True], ids=["non-streaming", "streaming"])
@pytest.mark.parametrize("api", APIS)
def test_routed_responses_equal_direct_responses_and_later_turns_hit_the_cache(
    replica_urls, router, create_client, api, stream
):
    system = generate_prose(secrets.token_hex(), 1800)
    # The salt prevents the direct conversation from populating the cache for the routed one.
    direct = create_client(replica_urls[0]).send_conversation(
        api, system, QUESTIONS, stream=stream, cache_salt="direct"
    )
    routed = create_client(router.url).send_conversation(api, system, QUESTIONS, stream=stream)

    assert all(turn.text for turn in direct)
    assert [turn.text for turn in routed] == [turn.text for turn in direct]
    assert routed[0].cached_tokens == 0
    for earlier, later in pairwise(routed):
        assert_continues(earlier, later)


@pytest.mark.parametrize("api", APIS)
def test_tenant_does_not_hit_the_cache_of_another_tenant(tenant_router, create_client, api):
    system, messages = generate_prose(secrets.token_hex(), 1200), [{"role": "user", "content": QUESTIONS[0]}]
    first, second = (create_client(tenant_router.url, key=f"{name}-key") for name in ("first", "second"))

    cached_tokens = [
        client.send_turn(api, system, messages).cached_tokens for client in (first, first, second, second)
    ]

    assert [tokens > 0 for tokens in cached_tokens] == [False, True, False, True]


def test_prefix_policy_approaches_the_unlimited_cache_hit_rate_under_locust(replica_urls):
    # The policy assigns the first 10 to 13 conversations to the replica that has the system prompt cached,
    # and spreads the rest. The exact count depends on which requests overlap, so conversation_count / 2,
    # the bound for four replicas, must be far above it.
    conversation_count, turn_count = 96, 8
    options = SCENARIOS["conversations"].locust_options.split()
    options += [f"--conversations={conversation_count}", f"--turns={turn_count}"]
    options += ["--pause=0.1", "--reply-tokens=8"]

    result = measure_policy("prefix", replica_urls, options)

    assert (result.served_count, result.failed_count) == (conversation_count * turn_count, 0)
    assert 0.95 <= result.hit_rate / result.unlimited_hit_rate <= 1.001
    assert result.max_replica_share <= 2 / len(replica_urls)
