"""Reports a vLLM replica's CPU tier and KV events. Both are optional, so their absence is only a note."""

import asyncio
from urllib.parse import urlsplit

import aiohttp

from prefix_router.cli.diagnostics.result import CheckResult
from prefix_router.cluster import probes
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.kv_events import EVENT_SOURCES_PATH, parse_event_sources, resolve_endpoint

MAX_PROBED_RANKS = 64
ZMTP_SIGNATURE_START = b"\xff"  # A ZeroMQ socket sends this to every peer that connects.

# With port 0, vLLM binds only VLLM_HOST_IP, and neither ranks nor replicas on one host can collide.
_EVENTS_REMEDY = (
    "Set VLLM_HOST_IP to the address in its url, and start it with --kv-events-config "
    """'{"enable_kv_cache_events":true,"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'. """
    "Events contain prompt tokens, so let only the router reach those ports (docs/deploying.md)."
)
_TIER_REMEDY = (
    "Start it with --kv-offloading-size GIB, where GIB is a multiple of the KV cache memory in its log and "
    "fits in /dev/shm. docs/benchmarks.md has the measured gain."
)


def check_cpu_tier(result: CheckResult, metrics: EngineMetrics, rank_count: int) -> None:
    if cpu_tokens := metrics.cpu_cache_tokens:
        result.details.append(f"CPU tier of {cpu_tokens:,} tokens" + " each" * (rank_count > 1))
        if cpu_tokens <= (metrics.cache_tokens or 0):
            result.notes.append(
                "Its CPU tier is too small to help: it repeats the GPU cache's contents, and is no larger. "
                + _TIER_REMEDY
            )
    elif metrics.cpu_hit_tokens:
        result.details.append("external cache of unreported size")
    else:
        result.notes.append(
            "It reports no CPU tier. With one, a prefix evicted from the GPU is loaded from host memory "
            f"instead of recomputed. {_TIER_REMEDY}"
        )


async def check_kv_events(
    result: CheckResult, session: aiohttp.ClientSession, replica: ReplicaConfig, timeout_s: float
) -> None:
    response = await probes.fetch(session, replica, EVENT_SOURCES_PATH, timeout_s=timeout_s)
    if response.status not in (200, 404):
        cause = response.error or f"status {response.status}"
        result.notes.append(f"Its {EVENT_SOURCES_PATH} cannot be read ({cause}), so KV events are not used.")
        return
    sources = list(parse_event_sources(response.body).values())[:MAX_PROBED_RANKS]
    if not sources:
        result.notes.append(
            "It lists no KV events. With them, the router tracks what is cached instead of estimating it. "
            + _EVENTS_REMEDY
        )
        return
    replay_endpoints = [source.replay_endpoint for source in sources if source.replay_endpoint]
    publisher_error, replay_error = await asyncio.gather(
        _probe_endpoints([source.endpoint for source in sources], replica.url, timeout_s),
        _probe_endpoints(replay_endpoints, replica.url, timeout_s),
    )
    if publisher_error:
        result.notes.append(f"Its KV events cannot be reached from here: {publisher_error}. {_EVENTS_REMEDY}")
    elif replay_error or len(replay_endpoints) < len(sources):
        result.details.append("KV events without replay")
        state = f"cannot be reached from here: {replay_error}" if replay_error else "is off"
        result.notes.append(
            f"Replay of its KV events {state}. With it, the router recovers the events that it missed. "
            + _EVENTS_REMEDY
        )
    else:
        result.details.append("KV events with replay")


async def _probe_endpoints(endpoints: list[str], replica_url: str, timeout_s: float) -> str | None:
    """Returns the first error, or None if every endpoint is a reachable ZeroMQ socket."""
    errors = await asyncio.gather(*(_probe_endpoint(each, replica_url, timeout_s) for each in endpoints))
    return next(filter(None, errors), None)


async def _probe_endpoint(endpoint: str, replica_url: str, timeout_s: float) -> str | None:
    """Reads one byte of the greeting. It never subscribes, so it receives no event."""
    address = resolve_endpoint(endpoint, replica_url)
    if address is None:
        return f"{endpoint[:120]} is neither a TCP port nor an ipc:// socket of a replica on loopback"
    try:
        async with asyncio.timeout(timeout_s):
            reader, writer = await _open_connection(address)
            try:
                greeting = await reader.read(1)
            finally:
                writer.close()
    except TimeoutError:
        return f"{address} did not respond in {timeout_s:g} s"
    except OSError as error:
        return f"connecting to {address} failed with {type(error).__name__}"
    return None if greeting == ZMTP_SIGNATURE_START else f"{address} is not a ZeroMQ socket"


async def _open_connection(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if address.startswith("tcp://"):
        url = urlsplit(address)
        return await asyncio.open_connection(url.hostname, url.port)
    path = address.removeprefix("ipc://")
    is_abstract = path.startswith("@")  # ZeroMQ's notation for Linux's abstract namespace.
    return await asyncio.open_unix_connection("\0" + path[1:] if is_abstract else path)
