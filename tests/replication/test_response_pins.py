"""One tenant's writes do not push a smaller tenant's pins out of the replicated journal."""

from prefix_router.cluster.response_affinity import MAX_PINS, RENEWALS_PER_WRITE, ResponsePinned
from prefix_router.replication.shared_state import PINS_KEY
from tests.replication.router_node import RouterNode


def test_small_tenants_pin_stays_in_the_journal_under_many_writes_by_another_tenant():
    node = RouterNode()
    affinity, journal = node.response_affinity, node.state.journals[PINS_KEY]
    affinity.put("resp_zen", "a", "zen")
    [record] = journal.find_missing_records({})
    for serial in range(110_000):
        affinity.put(f"resp_{serial}", "a", "acme")
    assert affinity.get("resp_zen").tenant == "zen"
    assert affinity.get("resp_0") is None
    assert record in journal.find_missing_records({})


def test_renewals_are_spread_over_writes_and_no_pin_leaves_the_journal_meanwhile():
    node, published = RouterNode(), []
    affinity, journal = node.response_affinity, node.state.journals[PINS_KEY]
    for serial in range(MAX_PINS // 4):
        affinity.put(f"resp_zen_{serial}", "a", "zen")
    expected_records = journal.find_missing_records({}).keys()
    node.events.subscribe(ResponsePinned, published.append)
    for serial in range(2 * MAX_PINS):
        published.clear()
        affinity.put(f"resp_{serial}", "a", "acme")
        assert len(published) <= 1 + RENEWALS_PER_WRITE
        if serial % (MAX_PINS // 16) == 0:
            assert expected_records <= journal.find_missing_records({}).keys()
