"""A released and a current router share one Redis. PREFIX_ROUTER_RELEASE names the released executable."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.compatibility.capture_commands import build_release_command
from tests.compatibility.deployment import Deployment, wait_for_in_flight
from tests.compatibility.follow_ups import assert_follow_ups_reach_owners, get_placement
from tests.compatibility.request_cases import (
    CHAT,
    REQUEST_CASES,
    RESPONSES,
    TENANT,
    build_chat_body,
    send_request,
)
from tests.compatibility.stub_engine import BLOCK_HEADER

RELEASE_EXECUTABLE = os.environ.get("PREFIX_ROUTER_RELEASE")


@pytest.mark.skipif(not RELEASE_EXECUTABLE, reason="PREFIX_ROUTER_RELEASE is not set")
@pytest.mark.parametrize(("writer_name", "reader_name"), [("release", "current"), ("current", "release")])
def test_routers_agree_on_owners_stored_responses_and_load(stack, tmp_path, writer_name, reader_name):
    executor = stack.enter_context(ThreadPoolExecutor(2))
    deployment = Deployment(stack, tmp_path)
    routers = {
        "release": deployment.start_router(build_release_command(RELEASE_EXECUTABLE)),
        "current": deployment.start_router(),
    }
    for router in routers.values():
        deployment.wait_for_sync(router)
    writer, reader = routers[writer_name], routers[reader_name]

    owners = {case.name: case.send(writer, case.body).headers["X-Router-Replica"] for case in REQUEST_CASES}
    # With no `request_id`, the current router signs the response's ID and release 0.1.0 does not.
    stored = send_request(writer, RESPONSES, {"model": "model-a", "input": "Hello"}, TENANT)

    # Two requests at once are a load that the traffic above never had. The channel is ordered, so a reader
    # that shows it has applied every earlier record.
    body = build_chat_body("only-a", "Hello")
    blocked = [executor.submit(send_request, writer, CHAT, body, None, {BLOCK_HEADER: "1"}) for _ in range(2)]
    wait_for_in_flight(reader, "a", 2)
    deployment.engines["a"].unblocked.set()
    assert [future.result().status for future in blocked] == [200, 200]
    wait_for_in_flight(reader, "a", 0)

    assert_follow_ups_reach_owners(reader, owners)
    follow_up_body = {"model": "model-a", "input": "Continue.", "previous_response_id": stored.json()["id"]}
    follow_up = send_request(reader, RESPONSES, follow_up_body, TENANT)
    assert get_placement(follow_up) == (200, stored.headers["X-Router-Replica"], "pinned")
