import ssl
from collections import Counter
from pathlib import Path

import trustme

from loadtests.support.fake_dns import HOST
from loadtests.support.processes import find_free_port, wait_until
from prefix_router.cluster.discovery import Discovery
from prefix_router.config.loader import parse_config
from tests.support.fake_engine import (
    build_vllm_page,
    generate_prompt,
    get_serving_replica,
    get_used_replicas,
    post_chat_text,
    run_fake_engine,
    wait_for_log,
)
from tests.support.scripted_replica import run_scripted_replica


def test_replicas_follow_dns_from_two_to_six_to_three(start_fast_router, stack, dns_addresses_path):
    port, addresses = find_free_port(), [f"127.0.0.{number}" for number in range(1, 7)]
    servers = [stack.enter_context(run_fake_engine(address, port)) for address in addresses]

    def set_replica_count(replica_count):
        dns_addresses_path.with_suffix(".new").write_text(" ".join(addresses[:replica_count]))
        dns_addresses_path.with_suffix(".new").replace(dns_addresses_path)

    set_replica_count(2)
    router = start_fast_router([f"dns+http://{HOST}:{port}"])
    owners = {prompt: get_serving_replica(router, prompt) for prompt in (generate_prompt() for _ in range(8))}
    set_replica_count(6)
    wait_until(
        lambda: get_serving_replica(router) and all(server.requests for server in servers),
        "all six to get requests",
    )
    assert {prompt: get_serving_replica(router, prompt) for prompt in owners} == owners

    for replica_count, expected_log in (3, "has 3 addresses"), (0, "keeping the last 3"):
        set_replica_count(replica_count)
        wait_for_log(router, expected_log)
        for server in servers:
            server.requests.clear()
        wait_until(lambda: get_serving_replica(router) and all(server.requests for server in servers[:3]))
        assert not any(server.requests for server in servers[3:])
        assert {prompt: get_serving_replica(router, prompt) for prompt in owners} == owners


def test_host_with_no_addresses_is_used_once_it_resolves(start_fast_router, engines, dns_addresses_path):
    dns_addresses_path.write_text("")
    router = start_fast_router([f"dns+http://{HOST}:{engines['a'].server_port}"], ready_path="/health")
    assert post_chat_text(router).status == 503
    dns_addresses_path.write_text("127.0.0.1")
    wait_until(lambda: post_chat_text(router).status == 200)


def test_certificate_is_verified_against_the_host_name(
    start_fast_router, stack, dns_addresses_path, tmp_path
):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(context)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    port = stack.enter_context(run_scripted_replica(tls=context)).server_address[1]
    dns_addresses_path.write_text("127.0.0.1")
    router = start_fast_router(
        [{"url": f"dns+https://{HOST}:{port}", "name": "pool"}], env={"SSL_CERT_FILE": str(ca)}
    )
    assert get_serving_replica(router).startswith("pool.")


async def test_system_resolver_is_used_and_a_static_entry_overrides_a_resolved_address():
    text = b"replicas: [dns+https://localhost:1, dns+localhost:2, {url: '127.0.0.1:2', drain: true}]"
    entries, discovery = parse_config(text, Path("r.yaml")).replicas, Discovery()
    await discovery.resolve_new_hosts(entries)
    actual = [(server.url, server.tls_name, server.drain) for server in discovery.list_servers(entries)]
    assert actual == [("https://127.0.0.1:1", "localhost", False), ("http://127.0.0.1:2", None, True)]


def test_each_data_parallel_rank_is_a_replica(start_fast_router, engines, replica_entries):
    server = engines["a"]
    server.pages["/metrics"] = build_vllm_page(ranks=3)
    router = start_fast_router(replica_entries[:1])
    wait_until(lambda: len(get_used_replicas(router, 12)) == 3, "every rank to get requests")
    for prompt in (generate_prompt() for _ in range(6)):
        responses = [post_chat_text(router, prompt, {"X-data-parallel-rank": "9"}) for _ in range(2)]
        rank_headers = Counter(
            tuple(headers.get_all("X-data-parallel-rank")) for _, headers in server.requests[-2:]
        )
        assert rank_headers == {(responses[0].headers["X-Router-Replica"].removeprefix("a.rank"),): 2}

    server.pages["/metrics"] = build_vllm_page(ranks=1, started_at=2.0)
    wait_until(lambda: get_serving_replica(router) == "a", "the restart with one rank to be detected")
    assert "X-data-parallel-rank" not in server.requests[-1][1]
