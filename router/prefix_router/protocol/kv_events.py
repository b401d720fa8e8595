"""Parses a replica's list of KV event sockets, and decides which address the router may connect to."""

import re
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import msgspec

EVENT_SOURCES_PATH = "/kv_event_sources"

_TCP_ENDPOINT = re.compile(r"tcp://[^/]*:([1-9][0-9]{0,4})")
_IPC_ENDPOINT = re.compile(r"ipc://[^\x00-\x1f]{1,107}")  # The limit of a Unix socket's path.


class EventSource(msgspec.Struct, frozen=True):
    """The ZeroMQ publisher of one data-parallel rank."""

    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


class _PublisherConfig(msgspec.Struct):
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str = ""
    replay_endpoint: str | None = None
    topic: str = ""


_decode_publishers = msgspec.json.Decoder(dict[int, _PublisherConfig]).decode


def parse_event_sources(body: bytes) -> dict[int, EventSource]:
    """The enabled publishers by rank, with the addresses that the replica reports. Empty if malformed."""
    try:
        publishers = _decode_publishers(body)
    except ValueError, RecursionError:
        return {}
    return {
        rank: EventSource(config.endpoint, config.replay_endpoint, config.topic)
        for rank, config in publishers.items()
        if config.enable_kv_cache_events and config.publisher == "zmq" and config.endpoint
    }


def resolve_source(source: EventSource, replica_url: str) -> EventSource | None:
    """`source` with the addresses to connect to, or None if its publisher is out of the router's reach."""
    endpoint = resolve_endpoint(source.endpoint, replica_url)
    if endpoint is None:
        return None
    return EventSource(endpoint, resolve_endpoint(source.replay_endpoint or "", replica_url), source.topic)


def resolve_endpoint(endpoint: str, replica_url: str) -> str | None:
    """Takes only the port from a TCP `endpoint`, so that a replica cannot direct the router to another host.

    An ipc:// endpoint is accepted only if `replica_url` is on loopback. Any other endpoint gives None.
    """
    host = urlsplit(replica_url).hostname or ""
    if (match := _TCP_ENDPOINT.fullmatch(endpoint)) and int(match[1]) <= 65535:
        return f"tcp://[{host}]:{match[1]}" if ":" in host else f"tcp://{host}:{match[1]}"
    return endpoint if _IPC_ENDPOINT.fullmatch(endpoint) and _is_loopback(host) else None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
