"""Checks one replica: health, models, metrics, cache features, usage reporting and cache_salt isolation."""

import asyncio

import aiohttp

from prefix_router.cli.diagnostics.cache_checks import check_cpu_tier, check_kv_events
from prefix_router.cli.diagnostics.result import CheckResult
from prefix_router.cluster import probes, salt_probe
from prefix_router.cluster.salt_probe import IsolationVerdict
from prefix_router.config.schema import Config, ReplicaConfig
from prefix_router.protocol.engine_metrics import EngineMetrics, parse_rank_metrics
from prefix_router.protocol.model_list import Models, get_context_tokens

TIMEOUT_S = 5.0

_NO_METRICS_WARNING = (
    "It has no metrics of vLLM, SGLang or llama.cpp. The router will use its own request counts and "
    "the usage in responses, and must estimate the cache size and infer restarts. "
)
_METRICS_HINTS = {  # By the `owned_by` field of /v1/models.
    "vllm": "Start it without --disable-log-stats, and allow access to /metrics.",
    "sglang": "Start it with --enable-metrics --enable-cache-report.",
    "llamacpp": "Start it with --metrics.",
}


async def check_replica(
    session: aiohttp.ClientSession, replica: ReplicaConfig, config: Config
) -> CheckResult:
    result = CheckResult(f"{replica.name} ({replica.url})", details=["draining"] if replica.drain else [])
    paths = "/health", "/v1/models", "/metrics"
    health, models_response, metrics_response = await asyncio.gather(
        *(probes.fetch(session, replica, path, timeout_s=TIMEOUT_S) for path in paths)
    )
    if not health.status:
        result.errors.append(f"Cannot be reached: {health.error}. Start it, or correct its url.")
    elif health.is_fault:
        result.errors.append(f"/health returns {health.status}. Wait if it is loading, or read its log.")
    else:
        models = _check_models(result, models_response, replica)
        if models and health.status in (404, 405, 501):
            result.warnings.append("It has no /health, so only failed requests can reveal an engine failure.")
        ranks = _check_metrics(result, metrics_response, str(models[0].get("owned_by")) if models else "")
        metrics = ranks[0]
        if models and not result.errors:
            await _check_usage(result, session, replica, models[0]["id"], metrics.block_tokens or 0)
        if config.tenants:
            _check_isolation(result, await salt_probe.probe_isolation(session, replica, models, metrics))
        if metrics.engine == "vllm" and not result.errors:
            check_cpu_tier(result, metrics, len(ranks))
            await check_kv_events(result, session, replica, TIMEOUT_S)
    if replica.api_key and not (config.api_keys or config.tenants):
        result.warnings.append(
            "Its api_key authenticates only the router's probes, so clients must send that key themselves. "
            "Add `api_keys` to have the router authenticate clients and send the api_key upstream."
        )
    return result


def _check_models(
    result: CheckResult, response: probes.ProbeResponse, replica: ReplicaConfig
) -> Models | None:
    if models := probes.parse_models(response):
        result.details.append(", ".join(model["id"] for model in models))
        if context_tokens := get_context_tokens(models):
            result.details.append(f"context of {context_tokens:,} tokens")
    elif response.status in (401, 403) and replica.api_key:
        result.errors.append("It refuses its api_key. Use the value of the engine's --api-key option.")
    elif response.status in (401, 403):
        result.warnings.append(
            "It requires an API key, so it is assumed to serve every model. Set its `api_key`."
        )
    elif response.status == 404:
        result.errors.append("It has no /v1/models. Check that the url is the engine's, with no extra path.")
    else:
        result.warnings.append("Its model list cannot be read, so it is assumed to serve every model.")
    return models


def _check_metrics(result: CheckResult, response: probes.ProbeResponse, owned_by: str) -> list[EngineMetrics]:
    """Returns the metrics of each data-parallel rank."""
    ranks = parse_rank_metrics(response.body)
    metrics = ranks[0]
    if len(ranks) > 1:
        result.details.append(f"{len(ranks)} data-parallel ranks")
    if metrics.cache_tokens:
        result.details.append(f"cache of {metrics.cache_tokens:,} tokens" + " each" * (len(ranks) > 1))
    if response.status in (401, 403):
        result.warnings.append("Its /metrics requires an API key. Set the correct `api_key`.")
    elif metrics.engine is None:
        hint = _METRICS_HINTS.get(owned_by.partition("-")[0], "")
        result.warnings.append((_NO_METRICS_WARNING + hint).strip())
    elif metrics.prefix_caching is False:
        result.errors.append("Prefix caching is off. Start it with --enable-prefix-caching.")
    elif not metrics.cache_tokens:
        result.warnings.append("Its metrics lack the cache size, so the router cannot predict eviction.")
    if metrics.prefix_caching:
        result.details.append("prefix caching on")
    return ranks


async def _check_usage(
    result: CheckResult, session: aiohttp.ClientSession, replica: ReplicaConfig, model: str, block_tokens: int
) -> None:
    """Sends one short prompt twice, since some engines omit `cached_tokens` when it is zero."""
    text = "ping " * (min(block_tokens, 4096) + 8)
    request = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    for _ in range(2):
        response = await probes.fetch(session, replica, "/v1/chat/completions", request, TIMEOUT_S)
    if response.is_fault and response.status != 503:
        result.errors.append(f"A one-token request returns {response.status}. Read its log.")
    elif response.status == 200 and b'"cached_tokens"' not in response.body:
        result.warnings.append(
            "Its responses omit cached_tokens, so the router cannot detect a cache miss. "
            "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report."
        )


def _check_isolation(result: CheckResult, isolation_by_route: salt_probe.Verdicts) -> None:
    isolated = salt_probe.get_isolated_routes(isolation_by_route)
    if isolated:
        result.details.append(f"honors cache_salt on {', '.join(sorted(isolated))}")
    if shared := salt_probe.select_routes(isolation_by_route, IsolationVerdict.SHARED):
        result.errors.append(
            f"It shares cached tokens across cache_salt values on {', '.join(shared)}. "
            f"It gets no tenant traffic there. {salt_probe.SHARED_REMEDY}"
        )
    unverified = salt_probe.select_routes(
        isolation_by_route, IsolationVerdict.UNVERIFIED, IsolationVerdict.PENDING
    )
    if unverified or not (isolated or shared):
        result.errors.append(
            f"Its use of cache_salt cannot be verified on {', '.join(unverified) or 'any route'}. "
            f"It gets no tenant traffic there. {salt_probe.UNVERIFIED_REMEDY}"
        )
