from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.replication.journal import Journal


def create_journal(max_records=100, max_bytes=10_000):
    return Journal(max_records, max_bytes, ttl_s=60)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.binary(min_size=1, max_size=1), st.integers(1, 50)), max_size=30))
def test_two_copies_converge_after_exchanging_missing_records(writes):
    journals, expected = (create_journal(), create_journal()), {}
    for index, record, timestamp in writes:
        journals[index].merge_record(record, timestamp)
        expected[record] = max(timestamp, expected.get(record, 0))
    for sender, receiver in journals, journals[::-1]:
        for record, timestamp in sender.find_missing_records(receiver.find_missing_records({})).items():
            receiver.merge_record(record, timestamp)
    assert [journal.find_missing_records({}) for journal in journals] == [expected, expected]


def test_duplicate_or_older_record_is_not_merged():
    journal = create_journal()
    assert [timestamp for timestamp in (5, 5, 4, 6) if journal.merge_record(b"record", timestamp)] == [5, 6]


def test_journal_is_bounded_in_records_and_in_bytes():
    for journal in create_journal(max_records=10), create_journal(max_bytes=40):
        for index in range(1000):
            journal.add_record(b"%04d" % index, index)
        assert list(journal.find_missing_records({}).values()) == list(range(990, 1000))
        assert journal.capacity == 10
