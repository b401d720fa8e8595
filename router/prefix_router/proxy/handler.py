"""The path of a request: route, authenticate, receive, parse, pin, dispatch."""

from time import monotonic

from aiohttp import web

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.events import ClusterChanged
from prefix_router.protocol import routes
from prefix_router.protocol.api import Api
from prefix_router.protocol.content_encoding import parse_encoding
from prefix_router.protocol.errors import RouterError
from prefix_router.protocol.limits import MAX_INLINE_BYTES
from prefix_router.protocol.request_parser import ParseContext, ParsedBody, parse_body
from prefix_router.proxy import headers
from prefix_router.proxy.auth import AccessControl
from prefix_router.proxy.context import RequestContext, create_context
from prefix_router.proxy.dispatcher import Dispatcher
from prefix_router.proxy.http_request import HttpRequest
from prefix_router.proxy.keep_alive import KeepAliveWriter
from prefix_router.proxy.local_response import build_error_response, build_json_response
from prefix_router.proxy.lookups import ReplicaLookups
from prefix_router.proxy.parser_process import ParserProcess
from prefix_router.proxy.request_body import BufferBudget
from prefix_router.scheduling.events import EventBus


class RequestHandler:
    def __init__(
        self,
        cluster: Cluster,
        dispatcher: Dispatcher,
        lookups: ReplicaLookups,
        parser: ParserProcess,
        events: EventBus,
    ) -> None:
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._lookups = lookups
        self._parser = parser
        self._events = events
        self._budget = BufferBudget()
        self._access = AccessControl(cluster.config)
        events.subscribe(ClusterChanged, self._reload_access)

    async def handle_request(self, http_request: HttpRequest) -> web.StreamResponse:
        client, path = http_request.client, http_request.head.url.raw_path
        context = create_context(http_request, self._budget, monotonic())
        client.is_busy = True
        try:
            if client.writing_paused:  # The client pipelines requests, and has not read earlier responses.
                await http_request.writer.drain()
            return await self._serve_request(context, path)
        except RouterError as error:
            if isinstance(context.writer, KeepAliveWriter):
                return context.writer.write_error(error, context.route.api)
            return await context.send_local_response(build_error_response(error, path))
        finally:
            client.is_busy = False
            context.body.release()
            self._events.publish(context.build_finished_event(monotonic()))

    async def _serve_request(self, context: RequestContext, path: str) -> web.StreamResponse:
        http_request, access = context.http_request, self._access
        method = http_request.head.method
        if access.cors_origins:
            context.cors_lines = access.format_cors_lines(http_request)
        if method == "OPTIONS" and "Access-Control-Request-Method" in http_request.headers:
            return await context.send_local_response(access.build_preflight_response(http_request))

        route = context.route = routes.find_route(method, path)
        if route is routes.HEALTH or route is routes.READY:
            return await context.send_local_response(self._build_health_response(context))
        if access.requires_key:
            context.tenant, context.is_authenticated = access.authenticate(http_request), True
            context.dropped_headers |= headers.CREDENTIALS
        if route is routes.MODELS:
            return await context.send_local_response(await self._lookups.list_models(context))

        await context.body.receive(http_request)
        parsed = await self._parse_body(context, access)
        pinned_replica = None
        if route.api is Api.RESPONSES or route.response_id:
            pinned_replica = await self._lookups.find_pinned_replica(context, parsed)
        request = context.build_request(parsed.prompt, pinned_replica, access.service_classes[context.tenant])
        return await self._dispatcher.dispatch_request(context, request)

    def _build_health_response(self, context: RequestContext) -> web.Response:
        if context.route is routes.READY:
            if context.http_request.client.is_draining:
                raise RouterError(503, "The router is shutting down.")
            if not self._cluster.is_ready:
                raise RouterError(503, "No replica is available: each is down or draining.")
        return build_json_response({"status": "ok"})

    async def _parse_body(self, context: RequestContext, access: AccessControl) -> ParsedBody:
        """Also applies a tenant's edits to the body, and counts the parsed prompt against the budget."""
        by_name, body = context.headers.by_name, context.body
        encoding = parse_encoding(context.headers.fields) if b"content-encoding" in by_name else b""
        parse_context = ParseContext(
            context.route,
            by_name.get(b"content-type", b""),
            encoding,
            context.tenant,
            access.salt_secret,
            self._cluster.templates.served_models,
        )
        if encoding or body.size > MAX_INLINE_BYTES:
            parsed = await self._parser.parse_body(body.parts, parse_context)
        else:
            parsed = parse_body(b"".join(body.parts), parse_context)
        if parsed.new_suffix is not None:
            body.replace_suffix(parsed.kept_bytes, parsed.new_suffix)
            context.dropped_headers |= headers.CONTENT_ENCODING
            parsed.new_suffix = None
        if parsed.prompt.blocks:
            body.reserve(len(parsed.prompt.blocks.text))
        return parsed

    def _reload_access(self, event: ClusterChanged) -> None:
        self._access = AccessControl(self._cluster.config)
