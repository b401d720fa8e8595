"""The newest records of one kind, which this router and one sorted set in Redis should both contain.

A record is opaque bytes with the Unix time of its last write. Copies merge by keeping the later timestamp
(last writer wins), so they converge whatever the order or the number of deliveries.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

MAX_BATCH_RECORDS = 1000

type Records = dict[bytes, float]  # The timestamp of each record.


class Journal:
    def __init__(self, max_records: int, max_bytes: int, ttl_s: int) -> None:
        self.ttl_s = ttl_s
        self.is_merged = False  # With the copy in Redis, since the last fault.
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._records: OrderedDict[bytes, float] = OrderedDict()
        self._total_bytes = 0

    @property
    def capacity(self) -> int:
        """The number of records that Redis should keep: `max_records`, or fewer if `max_bytes` requires."""
        if not self._total_bytes:
            return self._max_records
        return min(self._max_records, max(1, self._max_bytes * len(self._records) // self._total_bytes))

    def add_record(self, record: bytes, timestamp: float) -> None:
        records = self._records
        if records.pop(record, None) is None:
            self._total_bytes += len(record)
        records[record] = timestamp
        while len(records) > self._max_records or self._total_bytes > self._max_bytes:
            self._total_bytes -= len(records.popitem(last=False)[0])

    def merge_record(self, record: bytes, timestamp: float) -> bool:
        """Adds a remote record if it is absent or newer than the local one, and returns whether it did."""
        is_newer = timestamp > self._records.get(record, 0)
        if is_newer:
            self.add_record(record, timestamp)
        return is_newer

    def find_missing_records(self, other: Mapping[bytes, float]) -> Records:
        """The records that `other` lacks or has older. If it is full, omits those that it would evict."""
        cutoff = min(other.values()) if len(other) >= self.capacity else 0
        return {
            record: timestamp
            for record, timestamp in self._records.items()
            if timestamp > other.get(record, cutoff)
        }


def split_into_batches(records_by_key: Mapping[str, Records]) -> Iterator[tuple[str, Records]]:
    for key, records in records_by_key.items():
        items = list(records.items())
        for start in range(0, len(items), MAX_BATCH_RECORDS):
            yield key, dict(items[start : start + MAX_BATCH_RECORDS])
