"""Runs one workload through real router processes, and scores the result."""

import asyncio
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import msgspec
import psutil

from loadtests.support.goodput.client import WorkloadClient
from loadtests.support.goodput.modelled_replicas import run_modelled_replicas
from loadtests.support.goodput.paced_clock import PacedClock
from loadtests.support.goodput.peer_variants import PEER_VARIANTS
from loadtests.support.goodput.plans import build_profile
from loadtests.support.goodput.real_replicas import connect_real_replicas
from loadtests.support.peers import run_peer
from loadtests.support.processes import Process
from loadtests.support.servers import run_redis, run_router
from prefix_router.scheduling.slo import DEFAULT_SLO
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import DEFAULT_MAX_HOLD_S
from prefix_router.simulation.scoring import Score, compute_score
from prefix_router.simulation.workload import Workload

MAX_LAG_S = 0.075  # On the chat workload, twice this lag made TTFT several times higher.
MAX_FORWARDING_DELAY_S = 1.0  # A router that is short of CPU time exceeds this although the clock holds.
MAX_CPU_SHARE = 0.7
REQUEST_TIMEOUT_S = 900.0  # In virtual time.


class RunResult(msgspec.Struct):
    """One entry of the JSON results file."""

    workload: str
    load: float
    router: str
    replica_count: int = msgspec.field(name="replicas")
    clock_speed: float = msgspec.field(name="clock")
    duration_s: float
    seed: int
    score: Score
    lag_p99_s: float  # The lateness of the harness's timers, in virtual time.
    harness_cpu_share: float
    router_cpu_share: float
    cpu_tier_ratio: float = 0
    forwarding_delay_p99_s: float = 0  # Of first tokens through the router, in virtual time.

    @property
    def is_overloaded(self) -> bool:
        """Whether the machine was too slow for `clock_speed`, which invalidates the score."""
        return (
            self.lag_p99_s > MAX_LAG_S
            or self.forwarding_delay_p99_s > MAX_FORWARDING_DELAY_S
            or max(self.harness_cpu_share, self.router_cpu_share) > MAX_CPU_SHARE
        )


@contextmanager
def _run_routers(
    router: str, urls: Sequence[str], profile: EngineProfile, clock_speed: float, peers_directory: Path
) -> Iterator[list[tuple[str, Process]]]:
    """Yield the URL and process of each router instance.

    `router` is a peer variant followed by further options, or prefix-router followed by a count such as `x4`.
    """
    name, *options = router.split()
    with ExitStack() as stack:
        if variant := PEER_VARIANTS.get(name):
            options = [*variant.build_options(profile, clock_speed), *options]
            yield [
                stack.enter_context(run_peer(variant.peer, urls, *options, peers_directory=peers_directory))
            ]
            return
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config: dict[str, object] = {
            "max_hold": DEFAULT_MAX_HOLD_S / clock_speed,
            "slo": {"ttft": DEFAULT_SLO.ttft_s / clock_speed, "tpot": DEFAULT_SLO.tpot_s / clock_speed},
            "replicas": list(urls),
        }
        instance_count = int(options[0].removeprefix("x")) if options else 1
        if instance_count > 1:
            config["redis"] = stack.enter_context(run_redis(directory)).url
        routers = [stack.enter_context(run_router(config, directory)) for _ in range(instance_count)]
        yield [(instance.url, instance.process) for instance in routers]


def _get_cpu_time_s(routers: Sequence[tuple[str, Process]]) -> float:
    parents = [psutil.Process(process.pid) for _, process in routers]
    processes = [process for parent in parents for process in (parent, *parent.children(recursive=True))]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _compute_p99(values: Sequence[float]) -> float:
    return sorted(values)[len(values) * 99 // 100] if values else 0


async def run_workload(
    workload: Workload,
    router: str,
    fleet: int | Sequence[str],
    clock_speed: float,
    seed: int,
    peers_directory: Path,
    cpu_tier_ratio: float = 0,
) -> RunResult:
    """`fleet` is either the number of modelled replicas or the URLs of real replicas."""
    clock = PacedClock(clock_speed)
    variant = PEER_VARIANTS.get(router.split()[0])
    profile = replace(build_profile(cpu_tier_ratio), block_tokens=workload.block_tokens)
    replica_context = (
        run_modelled_replicas(fleet, profile, clock, include_usage=bool(variant and variant.needs_usage))
        if isinstance(fleet, int)
        else connect_real_replicas(fleet)
    )
    async with replica_context as replicas:
        stack = ExitStack()
        # Start and stop the routers in a thread, because the replicas on this event loop must keep serving.
        routers = await asyncio.to_thread(
            stack.enter_context, _run_routers(router, replicas.urls, profile, clock_speed, peers_directory)
        )
        try:
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S / clock_speed),
            ) as session:
                router_urls = [url for url, _ in routers]
                send_session_id = bool(variant and variant.needs_session_id)
                client = WorkloadClient(workload, clock, session, router_urls, replicas, send_session_id)
                before = time.monotonic(), time.process_time(), _get_cpu_time_s(routers)
                await client.replay_workload()
                after = time.monotonic(), time.process_time(), _get_cpu_time_s(routers)
                lag_p99_s = _compute_p99(clock.lags_s)
        finally:
            await asyncio.to_thread(stack.close)
    wall_s, harness_cpu_s, router_cpu_s = (end - start for start, end in zip(before, after, strict=True))
    return RunResult(
        workload.name,
        workload.load,
        router,
        len(replicas.urls),
        clock_speed,
        workload.duration_s,
        seed,
        compute_score(workload, client.records),
        lag_p99_s,
        harness_cpu_s / wall_s,
        router_cpu_s / wall_s,
        cpu_tier_ratio,
        _compute_p99(client.forwarding_delays_s),
    )
