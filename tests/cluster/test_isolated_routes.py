"""Indirect evidence of isolation counts only while no other route contradicts it."""

import pytest

from prefix_router.cluster.salt_probe import IsolationVerdict, get_isolated_routes


@pytest.mark.parametrize("indirect", [IsolationVerdict.VALIDATED, IsolationVerdict.UNCACHED])
@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (IsolationVerdict.ISOLATED, {"chat", "responses"}),
        (IsolationVerdict.ABSENT, {"chat"}),
        (IsolationVerdict.SHARED, set()),
        (IsolationVerdict.PENDING, set()),
        (IsolationVerdict.UNVERIFIED, set()),
    ],
)
def test_indirect_evidence_depends_on_the_other_routes(indirect, other, expected):
    assert get_isolated_routes({"chat": indirect, "responses": other}) == expected
