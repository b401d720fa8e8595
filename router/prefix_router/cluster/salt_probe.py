"""Tests whether a replica isolates the caches of different `cache_salt` values, on each route.

One prompt is sent twice with one salt, and then with two others. Every salt is new, so a cached token
in any response but the second was shared across salts.
"""

import asyncio
import secrets
from collections.abc import Mapping
from enum import StrEnum

import aiohttp

from prefix_router.cluster import probes
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.model_list import Models, get_context_tokens
from prefix_router.protocol.probe_requests import (
    INVALID_SALT,
    SALTED_ROUTES,
    UNSALTED_ROUTES,
    add_cache_salt,
    build_probe_body,
    has_cached_tokens,
    is_salt_validation_error,
)

TIMEOUT_S = 60.0
MIN_PROMPT_TOKENS = 300  # Longer than the 256-token chunks of external KV stores.
MAX_PROMPT_TOKENS = 8192


class IsolationVerdict(StrEnum):
    PENDING = "pending"  # The replica was busy or did not respond.
    ISOLATED = "isolated"  # The cache hit only with the same salt.
    UNCACHED = "uncached"  # It reported no hit at all, and its prefix caching is disabled.
    VALIDATED = "validated"  # It reported no hit at all, but it rejects an invalid salt.
    SHARED = "shared"
    UNVERIFIED = "unverified"  # It serves the route, with no evidence either way.
    UNSALTED = "unsalted"  # The route accepts no salt, and prefix caching may be enabled.
    ABSENT = "absent"  # It does not serve the route.


type Verdicts = Mapping[str, IsolationVerdict]  # By route.

SHARED_REMEDY = "Use an engine and a KV connector that honor cache_salt, or give each tenant its own fleet."
UNVERIFIED_REMEDY = (
    "Make it report cached tokens: vLLM needs --enable-prompt-tokens-details, and SGLang "
    "--enable-cache-report. If it requires a key, set its `api_key`."
)


def select_routes(verdicts: Verdicts, *kinds: IsolationVerdict) -> list[str]:
    return [route for route, verdict in verdicts.items() if verdict in kinds]


def get_isolated_routes(verdicts: Verdicts) -> frozenset[str]:
    """The routes that may carry tenant traffic.

    VALIDATED and UNCACHED say nothing about a KV connector. All routes share one cache, so they count only if
    every route that the replica serves has responded, and none is shared or unverified.
    """
    routes = select_routes(verdicts, IsolationVerdict.ISOLATED)
    if not select_routes(
        verdicts, IsolationVerdict.SHARED, IsolationVerdict.PENDING, IsolationVerdict.UNVERIFIED
    ):
        routes += select_routes(verdicts, IsolationVerdict.VALIDATED, IsolationVerdict.UNCACHED)
    return frozenset(routes)


async def probe_isolation(
    session: aiohttp.ClientSession, replica: ReplicaConfig, models: Models | None, metrics: EngineMetrics
) -> dict[str, IsolationVerdict]:
    model, token_count = models[0]["id"] if models else None, _choose_prompt_tokens(models, metrics)
    is_caching_disabled = metrics.prefix_caching is False

    async def probe_route(route: str) -> IsolationVerdict:
        body = build_probe_body(route, model, secrets.token_hex(4) + " ping" * token_count)

        async def send_probe(salt: object) -> probes.ProbeResponse:
            return await probes.fetch(session, replica, route, add_cache_salt(body, salt), TIMEOUT_S)

        first = await send_probe(salt := secrets.token_hex())
        if first.status != 200:
            return _classify_rejection(first)
        same_salt = await send_probe(salt)
        other_salts = await asyncio.gather(send_probe(secrets.token_hex()), send_probe(secrets.token_hex()))
        if any(has_cached_tokens(response.body) for response in (first, *other_salts)):
            return IsolationVerdict.SHARED
        if any(response.status != 200 for response in (same_salt, *other_salts)):
            return IsolationVerdict.PENDING
        if has_cached_tokens(same_salt.body):
            return IsolationVerdict.ISOLATED
        if is_caching_disabled:
            return IsolationVerdict.UNCACHED
        invalid_salt = await send_probe(INVALID_SALT)
        if is_salt_validation_error(invalid_salt.status, invalid_salt.body):
            return IsolationVerdict.VALIDATED
        return IsolationVerdict.PENDING if _is_transient(invalid_salt) else IsolationVerdict.UNVERIFIED

    verdicts = await asyncio.gather(*map(probe_route, SALTED_ROUTES))
    unsalted_verdict = IsolationVerdict.UNCACHED if is_caching_disabled else IsolationVerdict.UNSALTED
    return dict(zip(SALTED_ROUTES, verdicts, strict=True)) | dict.fromkeys(UNSALTED_ROUTES, unsalted_verdict)


def _choose_prompt_tokens(models: Models | None, metrics: EngineMetrics) -> int:
    """More than two cache blocks, and at most half of the context length."""
    token_count = min(max(MIN_PROMPT_TOKENS, 2 * (metrics.block_tokens or 0) + 16), MAX_PROMPT_TOKENS)
    context_tokens = get_context_tokens(models or [])
    return min(token_count, context_tokens // 2) if context_tokens else token_count


def _classify_rejection(response: probes.ProbeResponse) -> IsolationVerdict:
    if _is_transient(response):
        return IsolationVerdict.PENDING
    # vLLM returns 400 for a chat request to a model with no chat template.
    return (
        IsolationVerdict.ABSENT
        if response.status in (400, 404, 405, 422, 501)
        else IsolationVerdict.UNVERIFIED
    )


def _is_transient(response: probes.ProbeResponse) -> bool:
    return response.status in (0, 408, 429, 502, 503, 504)
