"""Samples prompts that missed the cache, and reports the sites at which prefixes repeatedly diverge."""

from collections import defaultdict, deque
from statistics import median_low, mode

import msgspec

from prefix_router.observability.counters import MAX_MODEL_NAME_LENGTH
from prefix_router.observability.prefix_divergence.classifier import DivergenceKind
from prefix_router.observability.prefix_divergence.compare import (
    MIN_SHARED_BYTES,
    Divergence,
    find_divergence,
)
from prefix_router.observability.prefix_divergence.layout import PromptLayout
from prefix_router.observability.prefix_divergence.sample_index import SAMPLE_TTL_S, SampleIndex
from prefix_router.observability.sampler import AdaptiveSampler
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.scheduling.attempt import Attempt

SAMPLE_BURST, SAMPLES_PER_S = 50, 4
MAX_SAMPLE_BYTES = 256 << 10
MIN_UNSEEN_FRACTION = 1 / 16  # Of a prompt, for it to be sampled.
# For a report: the minimum observations, and the minimum lost fraction of all prompt bytes since the first.
REPORT_THRESHOLDS = (4, 0.01)
AMBIGUOUS_REPORT_THRESHOLDS = (12, 0.2)
MAX_OBSERVATIONS = 512
MAX_REPORTS = 16
PENDING_TOKENS_HALF_LIFE_S = 60.0


class DivergenceSite(msgspec.Struct, frozen=True):
    model: str
    tenant: str
    kind: DivergenceKind
    location: str


class DivergenceReport(msgspec.Struct):
    site: DivergenceSite
    character_offset: int | None
    tool_number: int | None
    request_count: int  # Extrapolated from the sample, like `lost_tokens`.
    lost_tokens: float


class _Sample(msgspec.Struct, gc=False):
    text: bytes  # Truncated to MAX_SAMPLE_BYTES.
    seed: int
    prompt_bytes: int
    seen_bytes: int
    weight: int  # The number of requests that it represents.
    model: str
    tenant: str
    bytes_per_token: float
    total_bytes_before: int  # Of all the prompts before it.


class _Observation(msgspec.Struct, gc=False):
    observed_at: float
    divergence: Divergence
    site: DivergenceSite
    weight: int
    lost_tokens: float  # Scaled by `weight`.
    total_bytes_before: int
    is_counted: bool = False  # `lost_tokens` has been added to the pending tokens.


class DivergenceDetector:
    def __init__(self) -> None:
        self._sampler = AdaptiveSampler(SAMPLE_BURST, SAMPLES_PER_S)
        self._queue: deque[_Sample] = deque(maxlen=4 * SAMPLE_BURST)
        self._index = SampleIndex()
        self._observations: deque[_Observation] = deque(maxlen=MAX_OBSERVATIONS)
        self._total_bytes = self._unsampled_weight = 0
        self._pending_tokens = 0.0  # Lost to a confirmed divergence, in requests that may still be in flight.
        self._decayed_at = 0.0

    def sample_prompt(self, attempt: Attempt, blocks: BlockHashes, seen_bytes: int, weight: int) -> None:
        """The only method on a request's path. The prompt represents `weight` requests."""
        size, total_bytes_before = blocks.size, self._total_bytes
        self._total_bytes += weight * size
        if size - seen_bytes < max(MIN_SHARED_BYTES, size * MIN_UNSEEN_FRACTION):
            return
        self._unsampled_weight += weight
        if self._sampler.sample_event(attempt.started_at):
            sample = _Sample(
                blocks.text[:MAX_SAMPLE_BYTES],
                blocks.seed,
                size,
                seen_bytes,
                self._unsampled_weight,
                (attempt.request.prompt.model or "")[:MAX_MODEL_NAME_LENGTH],
                attempt.request.tenant,
                attempt.replica.token_estimator.bytes_per_token,
                total_bytes_before,
            )
            self._queue.append(sample)
            self._unsampled_weight = 0

    def process_next_sample(self, now: float) -> bool:
        """Analyzes at most one queued sample, and expires old state. Returns whether more are queued."""
        if self._queue:
            self._analyze_sample(self._queue.popleft(), now)
        self._index.evict_samples(now)
        if self._queue:
            return True
        while self._observations and self._observations[0].observed_at < now - SAMPLE_TTL_S:
            self._observations.popleft()
        self._pending_tokens *= 0.5 ** ((now - self._decayed_at) / PENDING_TOKENS_HALF_LIFE_S)
        self._decayed_at = now
        return False

    def consume_lost_tokens(self, unseen_tokens: float) -> float:
        """Returns how many of `unseen_tokens`, which matched no earlier prompt, a divergence explains."""
        for observations in self._list_confirmed_groups():
            for observation in observations:
                if not observation.is_counted:
                    observation.is_counted = True
                    self._pending_tokens += observation.lost_tokens
        consumed_tokens = min(unseen_tokens, self._pending_tokens)
        self._pending_tokens -= consumed_tokens
        return consumed_tokens

    def list_reports(self) -> list[DivergenceReport]:
        reports = map(_build_report, self._list_confirmed_groups())
        return sorted(reports, key=lambda report: -report.lost_tokens)[:MAX_REPORTS]

    def _analyze_sample(self, sample: _Sample, now: float) -> None:
        layout = PromptLayout(sample.text)
        seen_position = layout.get_text_position(sample.seen_bytes)
        candidates = self._index.match_and_insert(layout, sample.seed, seen_position, now)
        divergences = filter(
            None, [find_divergence(layout, other, sample.seen_bytes) for other in candidates]
        )
        # A match with an earlier turn of the same conversation outranks any other.
        divergence = max(
            divergences, key=lambda d: (d.kind is DivergenceKind.TRIMMED_HISTORY, d.lost_bytes), default=None
        )
        if divergence is None:
            return
        truncated_bytes = sample.prompt_bytes - MAX_SAMPLE_BYTES
        if truncated_bytes > 0 and divergence.lost_bytes > (MAX_SAMPLE_BYTES - sample.seen_bytes) / 2:
            divergence.lost_bytes += truncated_bytes  # Assume that the truncated text matches too.
        site = DivergenceSite(sample.model, sample.tenant, divergence.kind, divergence.location)
        lost_tokens = sample.weight * divergence.lost_bytes / sample.bytes_per_token
        self._observations.append(
            _Observation(now, divergence, site, sample.weight, lost_tokens, sample.total_bytes_before)
        )

    def _list_confirmed_groups(self) -> list[list[_Observation]]:
        groups: defaultdict[object, list[_Observation]] = defaultdict(list)
        for observation in self._observations:
            site = observation.site
            # Trimming is one problem, whichever message has the first difference.
            key = (site.model, site.tenant) if site.kind is DivergenceKind.TRIMMED_HISTORY else site
            groups[key].append(observation)
        return list(filter(self._is_confirmed, groups.values()))

    def _is_confirmed(self, observations: list[_Observation]) -> bool:
        is_ambiguous = all(observation.divergence.is_ambiguous for observation in observations)
        min_count, min_lost_fraction = AMBIGUOUS_REPORT_THRESHOLDS if is_ambiguous else REPORT_THRESHOLDS
        lost_bytes = sum([o.weight * o.divergence.lost_bytes for o in observations])
        total_bytes = self._total_bytes - observations[0].total_bytes_before
        return len(observations) >= min_count and lost_bytes >= min_lost_fraction * total_bytes


def _build_report(observations: list[_Observation]) -> DivergenceReport:
    divergences = [observation.divergence for observation in observations]
    offsets = [d.character_offset for d in divergences if d.character_offset is not None]
    return DivergenceReport(
        site=mode([observation.site for observation in observations]),
        character_offset=median_low(offsets) if offsets else None,
        tool_number=min([d.tool_number for d in divergences if d.tool_number], default=None),
        request_count=sum([observation.weight for observation in observations]),
        lost_tokens=sum([observation.lost_tokens for observation in observations]),
    )
