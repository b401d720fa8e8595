"""Derives findings from the workers' snapshots: problems for an operator, each with a remedy."""

from collections.abc import Iterator

import msgspec

from prefix_router.cluster.salt_probe import SHARED_REMEDY, UNVERIFIED_REMEDY, IsolationVerdict, select_routes
from prefix_router.config.schema import Config
from prefix_router.observability.counters import subtract_counters
from prefix_router.observability.prefix_divergence.classifier import DivergenceKind
from prefix_router.observability.prefix_divergence.detector import DivergenceReport, DivergenceSite
from prefix_router.observability.snapshot import WorkerSnapshot
from prefix_router.scheduling.slo import Slo

MAX_LISTED_ITEMS = 5  # Replica names or problems in one message.
FINDING_KINDS = (
    *DivergenceKind,
    "caching_off",
    "preemptions",
    "replica_out",
    "redis",
    "config",
    "worker_silent",
    "bypassed",
    "cache_shared",
    "isolation_unverified",
    "slo_infeasible",
)
_UNAVAILABLE_STATES = ("down", "hung", "failing")
_VALUE_DESCRIPTIONS = {
    DivergenceKind.TIMESTAMP: "a timestamp",
    DivergenceKind.REQUEST_ID: "a request ID",
    DivergenceKind.USER_NAME: "a user's name or details",
}


class Finding(msgspec.Struct, omit_defaults=True):
    """The encoded field names are part of /status."""

    kind: str
    message: str
    remedy: str
    replicas: list[str] | None = None
    location: str | None = msgspec.field(default=None, name="place")
    character_offset: int | None = msgspec.field(default=None, name="character")
    tokens_per_request: int | None = None
    request_count: int | None = msgspec.field(default=None, name="requests")
    model: str | None = None
    tenant: str | None = None


def collect_findings(snapshots: list[WorkerSnapshot], config: Config) -> list[Finding]:
    return [
        *_check_isolation(snapshots[0]),
        *_check_replicas(snapshots[0]),
        *_check_router(snapshots, config.workers),
        *_check_slos(snapshots, config),
        *map(_describe_divergence, _merge_divergences(snapshots)),
    ]


def _check_isolation(snapshot: WorkerSnapshot) -> Iterator[Finding]:
    for result, kind, problem, remedy in (
        (
            IsolationVerdict.SHARED,
            "cache_shared",
            "sharing cached tokens across cache_salt values",
            SHARED_REMEDY,
        ),
        (
            IsolationVerdict.UNVERIFIED,
            "isolation_unverified",
            "not verified to honor cache_salt",
            UNVERIFIED_REMEDY,
        ),
    ):
        routes_by_replica = {
            name: routes
            for name, replica in snapshot.replicas.items()
            if (routes := select_routes(replica.isolation, result))
        }
        if names := list(routes_by_replica):
            paths = ", ".join(sorted(set().union(*routes_by_replica.values())))
            message = f"{format_subject(names)} {problem} on {paths}, so no tenant traffic goes there."
            yield Finding(kind, message, remedy, names)


def _check_replicas(snapshot: WorkerSnapshot) -> Iterator[Finding]:
    replicas = snapshot.replicas.items()
    if errors := {name: r.error or r.state for name, r in replicas if r.state in _UNAVAILABLE_STATES}:
        causes = "; ".join(sorted(set(errors.values()))[:MAX_LISTED_ITEMS])
        message = f"{format_subject(list(errors))} out of use: {causes}."
        yield Finding("replica_out", message, "A replica comes back by itself once it answers.", list(errors))
    if names := [name for name, replica in replicas if replica.metrics.prefix_caching is False]:
        message = f"{format_subject(names)} running with prefix caching off, so nothing is reused there."
        yield Finding("caching_off", message, "Start vLLM with --enable-prefix-caching.", names)
    if bypass_shares := {name: replica.bypass_share for name, replica in replicas if replica.bypass_share}:
        message = (
            f"{format_subject(list(bypass_shares))} serving traffic that bypasses the router: up to "
            f"{max(bypass_shares.values()):.0%} of recent prompt tokens."
        )
        remedy = "Send all traffic through the router, and give routers that share replicas one `redis`."
        yield Finding("bypassed", message, remedy, list(bypass_shares))
    window = subtract_counters(snapshot.current.engines.by_replica, snapshot.baseline.engines.by_replica)
    if preemptions := {name: engine.preemptions for name, engine in window.items() if engine.preemptions}:
        message = (
            f"{format_subject(list(preemptions))} short of KV cache: {sum(preemptions.values()):,} "
            "preemptions in the last five minutes, each of which throws a request's work away."
        )
        remedy = "Add KV cache or replicas, or lower vLLM's --max-num-seqs."
        yield Finding("preemptions", message, remedy, list(preemptions))


def _check_router(snapshots: list[WorkerSnapshot], worker_count: int) -> Iterator[Finding]:
    if redis_error := next(filter(None, [snapshot.redis_error for snapshot in snapshots]), None):
        remedy = "Requests are still served. Until it is back, each router goes by what it alone knows."
        yield Finding("redis", f"Redis is unavailable: {redis_error}", remedy)
    if config_error := snapshots[0].config_error:
        yield Finding("config", config_error, "The last good settings stay in use until it is fixed.")
    if (missing_count := worker_count - len(snapshots)) > 0:
        message = f"{missing_count} of {worker_count} workers did not answer, so these figures are partial."
        remedy = "A dead worker is replaced at once, a frozen one in a minute."
        yield Finding("worker_silent", message, remedy)


def _check_slos(snapshots: list[WorkerSnapshot], config: Config) -> Iterator[Finding]:
    reports = {(r.model, r.tenant): r for snapshot in snapshots for r in snapshot.infeasible_slos}
    for report in reports.values():
        message = (
            f"The fleet cannot meet the SLO {_format_slo(report.slo)} at any load: {report.infeasible_count} "
            f"of the last {report.request_count} requests would miss it even on an idle replica."
        )
        if config.policy == "prefix":
            message += " The router is scheduling them for throughput."
        remedy = (
            f"It could meet `slo: {_format_slo(report.suggested_slo)}`. Set that, or use faster replicas."
        )
        yield Finding(
            "slo_infeasible", message, remedy, model=report.model or None, tenant=report.tenant or None
        )


def _format_slo(slo: Slo) -> str:
    return f"{{ttft: {slo.ttft_s:g}, tpot: {slo.tpot_s:g}}}"


def format_subject(names: list[str]) -> str:
    """For example, "Replica a is" or "Replicas a, b are"."""
    suffix = f" and {len(names) - MAX_LISTED_ITEMS} more" if len(names) > MAX_LISTED_ITEMS else ""
    name_list = ", ".join(names[:MAX_LISTED_ITEMS]) + suffix
    return f"Replica {name_list} is" if len(names) == 1 else f"Replicas {name_list} are"


def _merge_divergences(snapshots: list[WorkerSnapshot]) -> list[DivergenceReport]:
    by_site: dict[DivergenceSite, DivergenceReport] = {}
    for snapshot in snapshots:
        for report in snapshot.divergences:
            empty = msgspec.structs.replace(report, request_count=0, lost_tokens=0)
            merged = by_site.setdefault(report.site, empty)
            merged.request_count += report.request_count
            merged.lost_tokens += report.lost_tokens
    return sorted(by_site.values(), key=lambda report: -report.lost_tokens)


def _describe_divergence(report: DivergenceReport) -> Finding:
    site, tool = report.site, report.tool_number
    tokens_per_request = int(float(f"{report.lost_tokens / report.request_count:.2g}"))
    cost = f"about {tokens_per_request:,} tokens a request could be cached"
    if site.kind is DivergenceKind.TOOL_ORDER:
        message = f"Tools come in a changing order, from tool {tool} on; {cost} if the order held."
        remedy = "Sort the tools by name."
    elif site.kind is DivergenceKind.TOOL_CHANGE:
        message = f"Tool {tool} changes between requests, ahead of shared text; {cost} if it held."
        remedy = "Keep the list of tools and their descriptions fixed."
    elif site.kind is DivergenceKind.TRIMMED_HISTORY:
        message = f"History is trimmed from the front, at the {site.location}; {cost} if it were kept."
        remedy = "Trim seldom and in large steps, so that most turns only append."
    else:
        subject = site.location[0].upper() + site.location[1:]
        if report.character_offset is not None:
            subject += f", near character {report.character_offset:,},"
        detail = f" and looks like {value}" if (value := _VALUE_DESCRIPTIONS.get(site.kind)) else ""
        message = f"{subject} changes between requests{detail}; {cost} if it moved to the end."
        remedy = "Put the shared text first, and the part that changes after it."
    return Finding(
        site.kind,
        message,
        remedy,
        location=site.location,
        character_offset=report.character_offset,
        tokens_per_request=tokens_per_request,
        request_count=report.request_count,
        model=site.model or None,
        tenant=site.tenant or None,
    )
