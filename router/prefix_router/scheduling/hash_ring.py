"""The consistent-hash ring: an order of replicas for any key, the same in every router."""

from collections.abc import Iterator, Mapping

import uhashring
from xxhash import xxh3_64_intdigest

VNODES_PER_WEIGHT = 128
MAX_VNODES = 4096


def _hash_key(key: int | str) -> int:
    return key if isinstance(key, int) else xxh3_64_intdigest(key.encode())


class HashRing:
    def __init__(self, weights: Mapping[str, float]) -> None:
        nodes = {
            name: {"vnodes": min(MAX_VNODES, max(1, round(weight * VNODES_PER_WEIGHT)))}
            for name, weight in weights.items()
        }
        self._ring = uhashring.HashRing(nodes, hash_fn=_hash_key)

    def walk(self, key: int) -> Iterator[str]:
        """Every replica's name once, starting with the owner of the 64-bit `key`."""
        first = self._ring.get_node(key)
        yield first
        # `range` copies the ring, so it is called only if the first choice is not accepted.
        for node in self._ring.range(key):
            if node["nodename"] != first:
                yield node["nodename"]
