"""The HTTP server of a mock replica: listener, authentication and error mapping."""

import hmac
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from prefix_router.mock_engine import errors
from prefix_router.mock_engine.backend import ReplicaSettings
from prefix_router.mock_engine.routes import Routes, create_json_response

KEEPALIVE_TIMEOUT_S = 5.0
MAX_BODY_BYTES = 256 * 2**20


@asynccontextmanager
async def serve_replica(settings: ReplicaSettings, host: str, port: int) -> AsyncIterator[int]:
    """Yields the bound port, which is ephemeral if `port` is 0. As in vLLM, shutdown aborts open streams."""
    async with AsyncExitStack() as stack:
        publisher = None
        if settings.kv_events:
            from prefix_router.mock_engine.event_publisher import open_publisher

            publisher = await stack.enter_async_context(open_publisher(host, settings.profile.block_tokens))
        runner = _create_runner(settings, Routes(settings, publisher))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, port, backlog=2048).start()
        yield runner.addresses[0][1]


def _create_runner(settings: ReplicaSettings, routes: Routes) -> web.AppRunner:
    auth_middlewares = [_create_auth_middleware(settings.api_key)] if settings.api_key else []
    app = web.Application(
        middlewares=[*auth_middlewares, _convert_errors_to_json], client_max_size=MAX_BODY_BYTES
    )
    app.add_routes(routes.build_route_table())
    app.on_response_prepare.append(_add_simulated_header)
    return web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=KEEPALIVE_TIMEOUT_S,
        shutdown_timeout=0.01,
    )


async def _add_simulated_header(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Simulated"] = "true"


def _create_auth_middleware(api_key: str) -> Middleware:
    expected = f"Bearer {api_key}".encode()

    @web.middleware
    async def check_api_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if request.path.startswith("/v1") and not hmac.compare_digest(authorization, expected):
            return create_json_response({"error": "Unauthorized"}, 401)
        return await handler(request)

    return check_api_key


@web.middleware
async def _convert_errors_to_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except msgspec.DecodeError as cause:
        return create_json_response(errors.ValidationError(cause).build_body(request.path), 400)
    except errors.ApiError as error:
        return create_json_response(error.build_body(request.path), error.status)
    except web.HTTPClientError as error:
        return create_json_response({"detail": error.reason}, error.status)
