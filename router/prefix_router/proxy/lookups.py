"""Fleet-wide lookups: the list of models, and which replica stores a response."""

import asyncio
from collections.abc import Collection, Iterable

import aiohttp
from aiohttp import web
from yarl import URL

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.probes import ProbeResponse, parse_models, read_response
from prefix_router.cluster.replication_status import ReplicationStatus
from prefix_router.cluster.response_affinity import ResponsePin
from prefix_router.protocol import limits
from prefix_router.protocol.errors import RouterError, quote_text
from prefix_router.protocol.request_parser import ParsedBody
from prefix_router.protocol.routes import build_response_path
from prefix_router.protocol.tenant_keys import is_response_owner
from prefix_router.proxy.context import RequestContext
from prefix_router.proxy.local_response import build_json_response

# A follow-up can reach this router before another router's pin for its response does.
_PIN_POLL_INTERVALS_S = (0.002, 0.004, 0.008, 0.016, 0.03, 0.06, 0.13)
_RESERVATION_CONFLICT_WAIT_S = 0.1  # For another router's simultaneous reservation of the same ID.
_NOT_STORED_STATUSES = (400, 404, 405, 410, 422, 501)


class ReplicaLookups:
    def __init__(
        self, cluster: Cluster, session: aiohttp.ClientSession, replication: ReplicationStatus | None
    ) -> None:
        self._cluster = cluster
        self._session = session
        self._replication = replication

    async def list_models(self, context: RequestContext) -> web.Response:
        endpoints = self._cluster.endpoints.values()
        # A list that was read with a replica's own key is only for a client that the router authenticated.
        cached = {
            endpoint: endpoint.models
            for endpoint in endpoints
            if endpoint.models is not None and (context.is_authenticated or not endpoint.config.api_key)
        }
        entries = [entry for models in cached.values() for entry in models]
        responses = await self._fetch_all([e for e in endpoints if e not in cached], "/v1/models", context)
        entries += [entry for response in responses.values() for entry in parse_models(response) or ()]
        if not entries:
            _raise_if_unauthorized(responses)
            if not self._cluster.is_ready:
                raise RouterError(503, "No replica is available to list its models.")
        return build_json_response(
            {"object": "list", "data": list({entry["id"]: entry for entry in entries}.values())}
        )

    async def find_pinned_replica(self, context: RequestContext, parsed: ParsedBody) -> str | None:
        """The only replica that can serve a request to the Responses API, if a stored response binds it."""
        replica = None
        if response_id := context.route.response_id or parsed.prompt.previous_response_id:
            replica = await self._locate_response(response_id, context)
        if parsed.request_id is not None and self._cluster.config.tenants:
            storing_replica = await self._reserve_response_id(parsed.request_id, context)
            replica = replica or storing_replica
        return replica

    async def _locate_response(self, response_id: str, context: RequestContext) -> str:
        """Another tenant's response gets the same 404 as one that does not exist."""
        cluster = self._cluster
        is_owner = self._check_signature(response_id, context.tenant)
        pin = await self._find_pin(response_id)
        if pin and not is_owner:  # The pin also decides for an ID signed with an earlier salt_secret.
            is_owner = pin.tenant == context.tenant
        # A reservation alone proves no ownership: a replica that was down may store another tenant's.
        is_only_reserved = pin is not None and not pin.replica
        if (is_owner and not is_only_reserved) or not (pin or cluster.config.tenants):
            if pin and pin.tenant == context.tenant and pin.replica in cluster.endpoints:
                return pin.replica
            if replica := await self._search_replicas(response_id, cluster.endpoints.values(), context):
                cluster.response_affinity.put(response_id, replica, context.tenant)
                return replica
        elif is_owner is None and self._replication and self._replication.may_lack_pins:
            raise RouterError(503, "The owner of this response is unknown until Redis is available again.")
        raise RouterError(404, f"No replica stores a response with the ID {quote_text(response_id)}.")

    async def _reserve_response_id(self, response_id: str, context: RequestContext) -> str | None:
        """Lets a tenant choose a response's ID, unless that would overwrite another tenant's response.

        Returns the replica that already stores the tenant's own response with that ID, if one does.
        """
        if len(response_id) > limits.MAX_RESPONSE_ID_CHARS or not build_response_path(response_id):
            limit = limits.MAX_RESPONSE_ID_CHARS
            raise RouterError(
                400, f"request_id must be 1 to {limit} printable characters, without / \\ or %."
            )
        affinity, endpoints = self._cluster.response_affinity, self._cluster.endpoints
        usable = [endpoint for endpoint in endpoints.values() if endpoint.health.is_usable]
        is_taken = (
            self._check_signature(response_id, context.tenant) is False
            or await self._find_pin(response_id)
            or await self._search_replicas(response_id, usable, context)
        )
        if not is_taken and not affinity.get(response_id):
            affinity.put(response_id, "", context.tenant)
            await asyncio.sleep(_RESERVATION_CONFLICT_WAIT_S if self._has_peers() else 0)
        pin = affinity.get(response_id)
        if pin is None or pin.tenant != context.tenant:
            raise RouterError(409, f"The request_id {quote_text(response_id)} is taken. Choose another.")
        return pin.replica if pin.replica in self._cluster.endpoints else None

    async def _find_pin(self, response_id: str) -> ResponsePin | None:
        affinity = self._cluster.response_affinity
        for interval_s in _PIN_POLL_INTERVALS_S:
            if not self._has_peers() or affinity.get(response_id):
                break
            await asyncio.sleep(interval_s)
        return affinity.get(response_id)

    def _has_peers(self) -> bool:
        return bool(self._replication and self._replication.peer_count)

    def _check_signature(self, response_id: str, tenant: str) -> bool | None:
        config = self._cluster.config
        if not config.tenants or not config.salt_secret:
            return None
        return is_response_owner(config.salt_secret, tenant, response_id)

    async def _search_replicas(
        self, response_id: str, endpoints: Collection[Endpoint], context: RequestContext
    ) -> str | None:
        """None only if every one of `endpoints` says that it does not store the response."""
        path = build_response_path(response_id)
        if path is None or len(response_id) > limits.MAX_RESPONSE_ID_CHARS:
            return None
        responses = await self._fetch_all(endpoints, path, context)
        for name, response in responses.items():
            if response.status == 200:
                return name
        _raise_if_unauthorized(responses)
        if sum(response.status in _NOT_STORED_STATUSES for response in responses.values()) < max(
            1, len(endpoints)
        ):
            raise RouterError(503, "A replica that may store this response did not answer.")
        return None

    async def _fetch_all(
        self, endpoints: Iterable[Endpoint], path: str, context: RequestContext
    ) -> dict[str, ProbeResponse]:
        """By replica name, from those of `endpoints` that are usable."""
        async with asyncio.TaskGroup() as group:
            tasks = {
                endpoint.config.name: group.create_task(self._fetch_one(endpoint, path, context))
                for endpoint in endpoints
                if endpoint.health.is_usable
            }
        return {name: task.result() for name, task in tasks.items()}

    async def _fetch_one(self, endpoint: Endpoint, path: str, context: RequestContext) -> ProbeResponse:
        client_headers, config = context.http_request.headers, endpoint.config
        if context.is_authenticated:
            credentials = {"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}
        else:
            credentials = {
                name: client_headers[name]
                for name in ("Authorization", "x-api-key")
                if name in client_headers
            }
        try:
            async with self._session.get(
                URL(config.url + path, encoded=True),
                headers=credentials,
                allow_redirects=False,
                server_hostname=config.tls_name,
            ) as response:
                return await read_response(response)
        except aiohttp.ClientError, TimeoutError, ValueError:
            return ProbeResponse()


def create_lookup_session() -> aiohttp.ClientSession:
    """Lookups are rare, so each opens its own connection, which no replica can have closed as idle."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True, limit=256),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=limits.LOOKUP_TIMEOUT_S),
    )


def _raise_if_unauthorized(responses: dict[str, ProbeResponse]) -> None:
    if any(response.status in (401, 403) for response in responses.values()):
        raise RouterError(401, "A replica refused the API key.")
