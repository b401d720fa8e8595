"""The bodies of the router's own requests to a replica, and what it looks for in their responses."""

import re
from collections.abc import Callable
from typing import Any

type Body = dict[str, Any]

# A replica serves only some of these routes, depending on its model. They are tried in this order.
HEALTH_PROBE_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
UNSALTED_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")  # vLLM reads no salt from a form.
INVALID_SALT = {"invalid": True}  # An engine that reads cache_salt requires a string.

_CACHED_TOKENS = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)"\s*:\s*[1-9]')


def _build_chat_body(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def _build_rerank_body(text: str) -> Body:
    return {"query": text, "documents": ["ping"]}


_BODY_BUILDERS: dict[str, Callable[[str], Body]] = {
    "/v1/chat/completions": _build_chat_body,
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/messages": _build_chat_body,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1, "store": False},
    "/v1/embeddings": lambda text: {"input": text},
    "/v1/score": lambda text: {"text_1": text, "text_2": "ping"},
    "/v1/rerank": _build_rerank_body,
    "/v2/rerank": _build_rerank_body,
}
SALTED_ROUTES = tuple(_BODY_BUILDERS)


def build_probe_body(route: str, model: str | None, text: str = "ping") -> Body:
    """A request with the prompt `text` that generates at most one token. `route` is in SALTED_ROUTES."""
    body = _BODY_BUILDERS[route](text)
    return {"model": model, **body} if model else body


def add_cache_salt(body: Body, salt: object) -> Body:
    return body | {"cache_salt": salt}


def has_cached_tokens(response_body: bytes) -> bool:
    """Whether the usage, in any API's format, reports at least one cached token."""
    return _CACHED_TOKENS.search(response_body) is not None


def is_salt_validation_error(status: int, response_body: bytes) -> bool:
    return status in (400, 422) and b"cache_salt" in response_body
