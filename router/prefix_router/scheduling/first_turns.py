"""A sliding window of conversations' first turns: the shared prefix of each, and its replica."""

from collections import Counter, deque

WINDOW_PER_REPLICA = 32
MAX_BURST = 4  # A prefix with at most this many first turns has a popularity of 0.
MAX_SAMPLES = 16  # Likewise, for one whole prompt: its repeats are probably samples.


class FirstTurnWindow:
    def __init__(self) -> None:
        # Whether two conversations' turns have interleaved since the last first turn. On an idle fleet this
        # is the only evidence of a second client.
        self.has_interleaved_turns = False
        self._window: deque[tuple[int, str]] = deque()
        self._by_prefix: dict[int, tuple[int, int]] = {}  # Its count in the window, and its first's index.
        self._by_replica: Counter[str] = Counter()
        self._total_count = 0

    def add(self, prefix_hash: int, replica_name: str, fleet_size: int) -> None:
        count, first_index = self._by_prefix.get(prefix_hash) or (0, self._total_count)
        self._by_prefix[prefix_hash] = count + 1, first_index
        self._by_replica[replica_name] += 1
        self._total_count += 1
        self.has_interleaved_turns = False
        self._window.append((prefix_hash, replica_name))
        while len(self._window) > WINDOW_PER_REPLICA * fleet_size:
            self._decrement_counts(*self._window.popleft())

    def remove(self, prefix_hash: int, replica_name: str) -> None:
        """Reverts the latest matching `add`, if it is still in the window."""
        for index, entry in enumerate(reversed(self._window), 1):
            if entry == (prefix_hash, replica_name):
                del self._window[-index]
                self._decrement_counts(prefix_hash, replica_name)
                self._total_count -= 1
                return

    def get_popularity(self, prefix_hash: int, is_whole_prompt: bool) -> float:
        """The prefix's share of the first turns since it appeared."""
        count, first_index = self._by_prefix.get(prefix_hash) or (0, 0)
        if count <= (MAX_SAMPLES if is_whole_prompt else MAX_BURST):
            return 0.0
        return (count - MAX_BURST) / min(len(self._window), max(count, self._total_count - first_index))

    def count_on_replica(self, replica_name: str) -> int:
        return self._by_replica[replica_name]

    def _decrement_counts(self, prefix_hash: int, replica_name: str) -> None:
        count, first_index = self._by_prefix.pop(prefix_hash)
        if count > 1:
            self._by_prefix[prefix_hash] = count - 1, first_index
        self._by_replica[replica_name] -= 1
        if not self._by_replica[replica_name]:
            del self._by_replica[replica_name]
