"""Encodes finished requests as recording lines. A thread writes them, so no request blocks on the disk."""

import asyncio
import hmac
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.events import ClusterChanged
from prefix_router.observability.recording import format
from prefix_router.observability.recording.files import RotatingWriter
from prefix_router.protocol.api import Api
from prefix_router.protocol.output_tokens import estimate_body_tokens, estimate_stream_tokens
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.events import AttemptStarted, EventBus, RequestFinished
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

FLUSH_INTERVAL_S = 1.0
MAX_FLEET_INTERVAL_S = 60.0  # The interval starts short and doubles, since estimates change most at first.
MAX_PENDING_BYTES = 16 << 20
REFERENCE_PREFILL_TOKENS = 2048

# Used if `salt_secret` is unset. Created at import, before the fork, so that workers share it. Never stored.
_FALLBACK_SECRET = secrets.token_hex(32)

log = logging.getLogger(__name__)
_encode_lines = msgspec.json.Encoder().encode_lines


class Recorder:
    """Applies reloads of the `record` setting. While that is unset, the handlers return immediately."""

    def __init__(self, cluster: Cluster, registry: ReplicaRegistry, events: EventBus) -> None:
        self._cluster = cluster
        self._registry = registry
        self._writer: RotatingWriter | None = None
        self._hash_key = b""
        # The prompt's size and hashes, and the replica's requests in flight, as of the first attempt.
        self._started: dict[Request, tuple[int, bytes, int]] = {}
        self._pending_lines: list[bytes] = []
        self._pending_bytes = self._dropped_count = 0
        self._fleet_written_at = self._fleet_interval_s = 0.0
        self._is_failing = False
        self._apply_config()
        events.subscribe(ClusterChanged, lambda event: self._apply_config())
        events.subscribe(AttemptStarted, self._on_attempt_started)
        events.subscribe(RequestFinished, self._on_request_finished)

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Flushes periodically, and once more on exit."""
        stop_requested = asyncio.Event()
        flush_task = asyncio.create_task(self._flush_until_stopped(stop_requested))
        try:
            yield
        finally:
            stop_requested.set()
            await flush_task

    def _on_attempt_started(self, event: AttemptStarted) -> None:
        """Hashes the prompt now, since its text is freed once the response begins."""
        if self._writer and (request := event.attempt.request) not in self._started:
            in_flight = event.attempt.replica.load.total_in_flight
            self._started[request] = (*self._hash_prompt(request.prompt), in_flight)

    def _on_request_finished(self, event: RequestFinished) -> None:
        if event.request is None or not (self._writer or self._started):
            return
        attempt, started = event.attempt, self._started.pop(event.request, None)
        if started is None and attempt is None:  # Its client disconnected while it was queued.
            started = (*self._hash_prompt(event.request.prompt), 0)
        has_failed = event.status >= 300 or (attempt and attempt.outcome is Outcome.FAILED)
        if started is None or event.route.api is Api.OTHER or has_failed:
            return
        if self._pending_bytes > MAX_PENDING_BYTES:
            self._dropped_count += 1
            return
        line = _encode_lines([_build_request_line(event, *started)])
        self._pending_lines.append(line)
        self._pending_bytes += len(line)

    def _apply_config(self) -> None:
        config, writer = self._cluster.config, self._writer
        secret = (config.salt_secret or _FALLBACK_SECRET).encode()
        key = hmac.digest(secret, b"prefix-router recording", "sha256")
        max_bytes = int(config.record_max_mb * 1e6)
        current = writer and (writer.directory, writer.max_total_bytes, self._hash_key)
        if config.record is None:
            self._writer = None
        elif current != (config.record, max_bytes, key):
            self._writer, self._hash_key = RotatingWriter(config.record, max_bytes), key
            log.info("Recording traffic in %s, up to %g MB", config.record, config.record_max_mb)

    def _hash_prompt(self, prompt: Prompt) -> tuple[int, bytes]:
        blocks = prompt.blocks
        if blocks is None:
            return 0, b""
        size = min(len(blocks.text), format.SEGMENT_OFFSETS[-1])
        return size, format.compute_keyed_hashes(blocks.text, blocks.seed, self._hash_key)

    async def _flush_until_stopped(self, stop_requested: asyncio.Event) -> None:
        while not stop_requested.is_set() or self._pending_lines:
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_requested.wait(), FLUSH_INTERVAL_S)
            lines, self._pending_lines, self._pending_bytes = self._pending_lines, [], 0
            if lines and self._writer:
                await self._write_lines(self._writer, lines)

    async def _write_lines(self, writer: RotatingWriter, lines: list[bytes]) -> None:
        key_id = hmac.digest(self._hash_key, b"id", "sha256")[:4].hex()
        fleet = self._build_fleet_line()
        header = _encode_lines([format.Header(format.VERSION, key_id), fleet])
        dropped_count, self._dropped_count = self._dropped_count, 0
        batch_size = max(1, writer.max_file_bytes // max(map(len, lines)))
        for start in range(0, len(lines), batch_size):
            data = b"".join(lines[start : start + batch_size])
            if dropped_count or abs(fleet.recorded_at - self._fleet_written_at) > self._fleet_interval_s:
                data += _encode_lines([msgspec.structs.replace(fleet, dropped_count=dropped_count)])
                self._fleet_written_at = fleet.recorded_at
                self._fleet_interval_s = min(
                    MAX_FLEET_INTERVAL_S, 2 * self._fleet_interval_s or FLUSH_INTERVAL_S
                )
            try:
                await asyncio.to_thread(writer.append_lines, header, data)
            except OSError as error:
                self._dropped_count += dropped_count + len(lines) - start
                if not self._is_failing:
                    log.error("Cannot record in %s: %s. Routing continues", writer.directory, error.strerror)
                self._is_failing = True
                return
            dropped_count = 0
        if self._is_failing:
            log.info("Recording in %s has resumed", writer.directory)
        self._is_failing = False

    def _build_fleet_line(self) -> format.RecordedFleet:
        config, replicas = self._cluster.config, self._registry.replicas.values()
        schedulable = [_describe_replica(replica) for replica in replicas if replica.is_schedulable]
        return format.RecordedFleet(round(time.time(), 4), config.policy, config.max_hold, schedulable)


def _build_request_line(
    event: RequestFinished, prompt_bytes: int, hashes: bytes, in_flight: int
) -> format.RecordedRequest:
    attempt, duration_s = event.attempt, event.finished_at - event.arrived_at
    usage, first_token_at = (attempt.usage, attempt.first_token_at) if attempt else (None, None)
    return format.RecordedRequest(
        arrived_at=round(time.time() - duration_s, 4),
        prompt_bytes=prompt_bytes,
        hashes=hashes,
        queued_s=round(event.queued_s, 4),
        duration_s=round(duration_s, 4),
        output_tokens=_count_output_tokens(attempt, event.response_tail) if attempt else 1,
        in_flight=in_flight,
        ttft_s=first_token_at and round(first_token_at - event.arrived_at, 4),
        prompt_tokens=usage.prompt_tokens if usage else None,
        cached_tokens=usage.cached_tokens if usage else None,
    )


def _count_output_tokens(attempt: Attempt, response_tail: bytes | bytearray) -> int:
    if attempt.usage:
        return attempt.usage.output_tokens
    bytes_per_token = attempt.replica.token_estimator.bytes_per_token
    if attempt.first_token_at is None:
        return estimate_body_tokens(attempt.response_bytes, bytes_per_token)
    return estimate_stream_tokens(attempt.response_bytes, response_tail, bytes_per_token)


def _describe_replica(replica: Replica) -> format.RecordedReplica:
    metrics, bytes_per_token = replica.metrics, replica.token_estimator.bytes_per_token
    load_token_s = None
    if metrics.load_s is not None and metrics.external_hit_tokens:
        load_token_s = round(metrics.load_s / metrics.external_hit_tokens, 9)
    return format.RecordedReplica(
        metrics.cache_tokens,
        metrics.block_tokens,
        metrics.prefix_caching,
        round(bytes_per_token, 3),
        REFERENCE_PREFILL_TOKENS,
        round(replica.cost_model.predict_prefill_s(int(REFERENCE_PREFILL_TOKENS * bytes_per_token), 0), 6),
        cpu_cache_tokens=_get_cpu_cache_tokens(replica),
        load_token_s=load_token_s,
        kv_bytes_per_token=metrics.kv_bytes_per_token,
    )


def _get_cpu_cache_tokens(replica: Replica) -> int:
    tier = replica.cache.cpu
    learned_tokens = round(tier.capacity_bytes / replica.token_estimator.bytes_per_token) if tier else 0
    return replica.cache_sizer.configured_cpu_tokens or replica.metrics.cpu_cache_tokens or learned_tokens
