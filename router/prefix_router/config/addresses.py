"""Parsers for addresses and URLs. Each raises a ValueError whose message never quotes the input."""

import re
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

DNS_PREFIX = "dns+"

_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]*|[0-9a-f:.]*:[0-9a-f:.]*")
_API_PATH = re.compile(r"/v1(/(chat/completions|completions|messages|responses|models))?$")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_MAX_DNS_LABEL_LENGTH = 63


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{_format_host(self.host)}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host == "localhost"


def parse_listen_address(text: str) -> Address:
    """Parses HOST:PORT, or a bare port, which means loopback."""
    _, host, port, path = _split_url(f"127.0.0.1:{text}" if text.isdigit() else text)
    if port is None or path:
        raise ValueError("it needs a host and a port, and no path")
    return Address(host, port)


def parse_base_url(text: str) -> str:
    """Returns the canonical URL: with a scheme, and with no /v1, trailing slash or default port."""
    scheme, host, port, path = _split_url(text)
    port_suffix = "" if port in (None, _DEFAULT_PORTS[scheme]) else f":{port}"
    return f"{scheme}://{_format_host(host)}{port_suffix}{_API_PATH.sub('', path)}"


def parse_replica_url(text: str) -> str:
    """Returns the canonical base URL, after DNS_PREFIX if `text` requests DNS discovery."""
    if prefix := re.match(r"(?i)dns(\+|://)", text):
        return DNS_PREFIX + parse_base_url(text[prefix.end() :])
    return parse_base_url(text)


def parse_origin(text: str) -> str:
    """Returns "*", or the origin as browsers serialize it in the Origin header."""
    if text == "*":
        return text
    origin = parse_base_url(text)
    if "://" not in text or origin.count("/") > 2:
        raise ValueError("an origin has a scheme and no path")
    return origin


def parse_redis_url(text: str) -> str:
    """Returns a redis://, rediss:// or unix:// URL. Only the Redis client can validate its query options."""
    url = re.sub("^valkey", "redis", text if "://" in text else f"redis://{text}")
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix":
            _ = parts.port  # Raises if the port is invalid.
            int(parts.path.strip("/") or 0)  # The client would silently use database 0 for any other path.
    except ValueError:
        raise ValueError("its host, port or database number is malformed") from None
    if parts.scheme not in ("redis", "rediss", "unix"):
        raise ValueError("its scheme is unsupported")
    return url


def _split_url(text: str) -> tuple[str, str, int | None, str]:
    """Returns the scheme, host, port and path of an HTTP URL. The scheme defaults to http."""
    if not re.fullmatch(r"[!-~]+", text) or "," in text:
        raise ValueError("it has a space, a comma or a character that is not ASCII")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise ValueError("its host or port is malformed") from None
    if parts.scheme not in _DEFAULT_PORTS or host in _DEFAULT_PORTS:
        raise ValueError("it must begin with http:// or https://")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("it has a user name or a query; a key goes in api_key")
    labels = host.removesuffix(".").split(".")
    has_valid_labels = all(0 < len(label) <= _MAX_DNS_LABEL_LENGTH for label in labels)
    if not _HOST.fullmatch(host) or host.isdigit() or not has_valid_labels:
        raise ValueError("its host is missing or malformed")
    if parts.netloc.endswith(":"):
        raise ValueError("its port is missing")
    return parts.scheme, host, port, parts.path.rstrip("/")


def _format_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host
