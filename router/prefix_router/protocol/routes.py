"""The paths that reach a replica.

A path is compared exactly as it was sent, neither decoded nor normalized, and the replica gets the spelling
in this table. So no spelling can mean one route here and another there.
"""

import re
from urllib.parse import quote, unquote

import msgspec

from prefix_router.protocol.api import Api
from prefix_router.protocol.errors import RouterError, quote_text


class Route(msgspec.Struct, frozen=True, gc=False):
    path: str
    api: Api = Api.OTHER
    method: str = "POST"
    runs_model: bool = True
    stream_api: Api | None = None  # The event format of its streams, if `api` does not say.
    is_multipart: bool = False
    authenticated_path: str | None = None  # The same route under a prefix where vLLM checks its API key.
    response_id: str | None = None  # The stored response that it reads or cancels.


NO_ROUTE = Route("")
HEALTH = Route("/health", method="GET")
READY = Route("/ready", method="GET")
MODELS = Route("/v1/models", method="GET")

_ROUTES = {
    route.path: route
    for route in (
        HEALTH,
        READY,
        MODELS,
        Route("/v1/chat/completions", Api.CHAT),
        Route("/v1/completions", Api.COMPLETIONS),
        Route("/v1/messages", Api.MESSAGES),
        Route("/v1/responses", Api.RESPONSES),
        Route("/v1/embeddings"),
        Route("/v1/score"),
        Route("/score", authenticated_path="/v1/score"),
        Route("/v1/rerank"),
        Route("/v2/rerank"),
        Route("/rerank", authenticated_path="/v1/rerank"),
        Route("/v1/audio/transcriptions", is_multipart=True, stream_api=Api.CHAT),
        Route("/v1/audio/translations", is_multipart=True, stream_api=Api.CHAT),
        Route("/v1/messages/count_tokens", runs_model=False),
        Route("/tokenize", runs_model=False),
        Route("/detokenize", runs_model=False),
    )
}
_STORED_RESPONSE_PATH = re.compile(r"/v1/responses/([^/]+)(/cancel)?")
# Nothing that an intermediary could interpret as a path separator.
_RESPONSE_ID = re.compile(r"(?!\.+$)[^/\\%\x00-\x1f\ud800-\udfff]+")


def find_route(method: str, path: str) -> Route:
    route = _ROUTES.get(path) or _match_stored_response_route(path)
    if route is None:
        raise RouterError(404, f"The router does not serve the path {quote_text(path)}.")
    if method != route.method and not (method == "HEAD" and route in (HEALTH, READY)):
        raise RouterError(405, f"{quote_text(path)} takes {route.method}, not {method}.")
    return route


def build_response_path(response_id: str) -> str | None:
    """The path of a stored response, or None for an ID that cannot safely be part of a path."""
    return f"/v1/responses/{quote(response_id, safe='')}" if _RESPONSE_ID.fullmatch(response_id) else None


def _match_stored_response_route(path: str) -> Route | None:
    match = _STORED_RESPONSE_PATH.fullmatch(path)
    if match and (base := build_response_path(response_id := unquote(match[1]))):
        cancel = match[2] or ""
        method = "POST" if cancel else "GET"
        return Route(
            base + cancel, method=method, runs_model=False, stream_api=Api.RESPONSES, response_id=response_id
        )
    return None
