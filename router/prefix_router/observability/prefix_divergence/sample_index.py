"""A bounded, expiring index of sampled prompts, for finding those that share text with a new one.

As in rsync, a stored prompt is indexed every STRIDE_BYTES and a new one is looked up at every offset of one
stride, so shared text is found at any shift.
"""

from collections import deque
from collections.abc import Sequence
from itertools import count, pairwise
from operator import itemgetter

from prefix_router.observability.prefix_divergence.compare import ANCHOR_BYTES
from prefix_router.observability.prefix_divergence.layout import PromptLayout

MAX_SAMPLES = 256
MAX_TOTAL_BYTES = 8 << 20
SAMPLE_TTL_S = 300.0
STRIDE_BYTES = 64
# Both count from the end of the prefix that an earlier prompt shared.
INDEXED_BYTES = 8192
_LOOKUP_OFFSETS = (96, 640, 4096)

_get_lookup_keys = itemgetter(*[slice(start, start + ANCHOR_BYTES) for start in range(STRIDE_BYTES)])
_INDEXED_SLICES = [slice(start, start + ANCHOR_BYTES) for start in range(0, INDEXED_BYTES, STRIDE_BYTES)]

type _Table = dict[bytes, tuple[int, PromptLayout]]  # Each key's latest prompt, with its sequence number.


class SampleIndex:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, PromptLayout, list[bytes]]] = deque()  # Oldest first.
        self._tables: dict[int, _Table] = {}  # By hash seed: only equal seeds can share a cache.
        self._sequence = count()
        self._total_bytes = 0

    def match_and_insert(
        self, layout: PromptLayout, seed: int, seen_position: int, now: float
    ) -> list[PromptLayout]:
        """Returns a few earlier prompts that share messages, tools, or text after `seen_position`."""
        table, tools = self._tables.setdefault(seed, {}), layout.tools
        tool_keys = [b"".join(sorted(tools)), tools[0], tools[-1]] if tools else []
        unseen = layout.text[seen_position : seen_position + INDEXED_BYTES]
        # Pairs of adjacent messages, last first. A later turn contains an earlier turn's last pair.
        turn_keys = [later[-256:] + earlier[-256:] for later, earlier in pairwise(layout.messages[:-11:-1])]
        candidates = [_find_latest(table, turn_keys[1:]), _find_latest(table, tool_keys)]
        for offset in _LOOKUP_OFFSETS:
            if offset + ANCHOR_BYTES < len(unseen):
                window = unseen[offset : offset + STRIDE_BYTES + ANCHOR_BYTES]
                candidates.append(_find_latest(table, _get_lookup_keys(window)))
        text_keys = map(unseen.__getitem__, _INDEXED_SLICES[: len(unseen) // STRIDE_BYTES])
        keys = [*turn_keys[:2], *tool_keys, *text_keys]
        table.update(dict.fromkeys(keys, (next(self._sequence), layout)))
        self._samples.append((now, seed, layout, keys))
        self._total_bytes += len(layout.text)
        return [candidate for candidate in dict.fromkeys(candidates) if candidate]

    def evict_samples(self, now: float) -> None:
        samples = self._samples
        while samples and (
            len(samples) > MAX_SAMPLES
            or self._total_bytes > MAX_TOTAL_BYTES
            or samples[0][0] < now - SAMPLE_TTL_S
        ):
            _, seed, layout, keys = samples.popleft()
            self._total_bytes -= len(layout.text)
            table = self._tables.get(seed, {})
            for key in keys:
                if key in table and table[key][1] is layout:
                    del table[key]
            if not table:
                self._tables.pop(seed, None)


def _find_latest(table: _Table, keys: Sequence[bytes]) -> PromptLayout | None:
    entry = max(filter(None, map(table.get, keys)), key=itemgetter(0), default=None)
    return entry[1] if entry else None
