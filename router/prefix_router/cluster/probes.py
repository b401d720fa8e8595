"""Sends the router's own requests to a replica."""

import errno
import os
from dataclasses import dataclass

import aiohttp

from prefix_router.cluster.health import ProbeResult
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.engine_metrics import PageFilter
from prefix_router.protocol.model_list import Models, parse_model_list
from prefix_router.protocol.probe_requests import HEALTH_PROBE_ROUTES, build_probe_body

DEFAULT_TIMEOUT_S = 2.5
HEALTH_PROBE_TIMEOUT_S = 8.0  # A recovered replica may never respond to a probe received while hung.
MAX_RESPONSE_BYTES = 8 << 20
RANK_HEADER = "X-data-parallel-rank"
LOCAL_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass(frozen=True)
class ProbeResponse:
    status: int = 0  # 0 if there was no response.
    body: bytes = b""
    error: str = ""  # Why there was no response.
    is_unreachable: bool = False
    is_timeout: bool = False

    @property
    def is_fault(self) -> bool:
        """A 5xx other than 501, which llama.cpp returns for a disabled route."""
        return self.status >= 500 and self.status != 501

    @property
    def is_transient_failure(self) -> bool:
        return self.is_fault or self.status in (0, 408, 425, 429)


def create_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # vLLM's idle timeout is 5 s.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "prefix-router", "Accept-Encoding": "identity"},
        read_bufsize=256 << 10,
    )


async def fetch(
    session: aiohttp.ClientSession,
    replica: ReplicaConfig,
    path: str,
    json: object = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    max_bytes: int = MAX_RESPONSE_BYTES,
) -> ProbeResponse:
    """Sends a GET, or a POST if `json` is given. A large /metrics page is filtered as it is read."""
    headers = {} if replica.rank is None else {RANK_HEADER: str(replica.rank)}
    if replica.api_key:
        headers["Authorization"] = f"Bearer {replica.api_key}"
    try:
        async with session.request(
            "GET" if json is None else "POST",
            replica.url + path,
            json=json,
            headers=headers,
            server_hostname=replica.tls_name,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=timeout_s),
        ) as response:
            if path == "/metrics":
                return await _read_metrics_page(response)
            return await read_response(response, max_bytes)
    except TimeoutError:
        return ProbeResponse(error=f"no answer in {timeout_s:g} s", is_timeout=True)
    except aiohttp.ClientConnectorError as error:
        if error.errno in LOCAL_RESOURCE_ERRNOS:  # The router's own limit, so the replica may be reachable.
            return ProbeResponse(error=os.strerror(error.errno), is_timeout=True)
        return ProbeResponse(error=_describe_connection_error(error), is_unreachable=True)
    except aiohttp.ClientError:
        return ProbeResponse(error="it closed the connection, or does not speak HTTP")


async def read_response(
    response: aiohttp.ClientResponse, max_bytes: int = MAX_RESPONSE_BYTES
) -> ProbeResponse:
    """Returns only the status if the body exceeds `max_bytes`."""
    chunks = []
    async for chunk in response.content.iter_any():
        chunks.append(chunk)
        if response.content.total_bytes > max_bytes:
            return ProbeResponse(response.status)
    return ProbeResponse(response.status, b"".join(chunks))


async def _read_metrics_page(response: aiohttp.ClientResponse) -> ProbeResponse:
    """Returns only the status if even the filtered page exceeds MAX_RESPONSE_BYTES."""
    page_filter = PageFilter()
    async for chunk in response.content.iter_any():
        page_filter.add_chunk(chunk)
        if page_filter.filtered_bytes > MAX_RESPONSE_BYTES:
            return ProbeResponse(response.status)
    return ProbeResponse(response.status, page_filter.get_page())


def parse_models(response: ProbeResponse) -> Models | None:
    return parse_model_list(response.body) if response.status == 200 else None


async def send_health_probe(
    session: aiohttp.ClientSession, replica: ReplicaConfig, model: str | None
) -> ProbeResult:
    for route in HEALTH_PROBE_ROUTES:
        body = build_probe_body(route, model)
        response = await fetch(session, replica, route, body, HEALTH_PROBE_TIMEOUT_S)
        if response.is_timeout or response.status in (429, 503):
            return ProbeResult.BUSY
        if response.status == 200:
            return ProbeResult.SUCCEEDED
        if not response.status or response.is_fault:
            return ProbeResult.FAILED
    return ProbeResult.DECLINED


def _describe_connection_error(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; SSL_CERT_FILE can name the authority that signed it"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; it may speak plain http"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name is unknown"
    return os.strerror(error.errno).lower() if error.errno else "a connection to it failed"
