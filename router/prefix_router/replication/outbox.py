"""Records that wait to be published, or to be stored."""

import asyncio
from collections import defaultdict

from prefix_router.replication.journal import Records


class Outbox:
    """While it is closed, records are dropped. The next merge of the journals recovers them."""

    def __init__(self) -> None:
        self.flush_due = asyncio.Event()
        self.is_open = False
        self.records: defaultdict[str, Records] = defaultdict(dict)  # By Redis key.

    def add_record(self, key: str, record: bytes, timestamp: float) -> None:
        if self.is_open:
            self.records[key][record] = timestamp
            self.flush_due.set()

    def pop_records(self) -> dict[str, Records]:
        records, self.records = self.records, defaultdict(dict)
        self.flush_due.clear()
        return records

    def close(self) -> None:
        self.is_open = False
        self.records.clear()
