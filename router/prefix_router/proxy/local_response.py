"""Responses that the router generates itself."""

import msgspec
from aiohttp import web

from prefix_router.protocol.errors import RouterError

_CLOSING_STATUSES = (400, 408, 413, 431)  # The rest of the request may still be on the connection.


def build_json_response(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def build_error_response(error: RouterError, path: str) -> web.Response:
    body = error.encode_body(is_anthropic=path.startswith("/v1/messages"))
    response = web.Response(
        status=error.status, body=body, headers=error.headers, content_type="application/json"
    )
    if error.status in _CLOSING_STATUSES:
        response.force_close()
    return response
