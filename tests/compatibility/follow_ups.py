"""The assertion that a router knows where each of REQUEST_CASES was sent."""

from tests.compatibility.request_cases import OTHER_TENANT, REQUEST_CASES, send_request


def get_placement(response):
    return response.status, response.headers["X-Router-Replica"], response.headers["X-Router-Reason"]


def assert_follow_ups_reach_owners(router, owners):
    """`owners` maps each case's name to the replica that served its first request."""
    actual = {case.name: get_placement(case.send(router, case.follow_up_body)) for case in REQUEST_CASES}
    expected = {case.name: (200, owners[case.name], case.follow_up_reason) for case in REQUEST_CASES}
    mismatches = {name: (actual[name], expected[name]) for name in expected if actual[name] != expected[name]}
    assert not mismatches, f"(actual, expected) placements by case: {mismatches}"
    for case in REQUEST_CASES:
        if case.follow_up_reason == "pinned":
            assert send_request(router, case.path, case.follow_up_body, OTHER_TENANT).status == 404, case.name
