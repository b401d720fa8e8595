"""Runs the policy comparison, then serves with background traffic until a signal arrives."""

import asyncio
import signal
from contextlib import suppress

import aiohttp
from rich.console import Console
from rich.live import Live

from prefix_router.demo.deployment import Deployment, ReplicaFactory, run_deployment
from prefix_router.demo.output import INTRODUCTION, build_comparison_table, format_usage_instructions
from prefix_router.demo.traffic import (
    CONVERSATION_COUNT,
    TrafficStats,
    run_background_traffic,
    run_conversation,
)

CONVERSATION_START_INTERVAL_S = 0.12
MEAN_PAUSE_S = 0.25


async def run_demo(serve_replica: ReplicaFactory, port: int, admin_port: int) -> None:
    task = asyncio.current_task()
    assert task is not None
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        # Cancel only once, so that a second signal does not interrupt the cleanup.
        asyncio.get_running_loop().add_signal_handler(
            signal_number, lambda: task.cancelling() or task.cancel()
        )
    console = Console(highlight=False, emoji=False)
    console.print(INTRODUCTION)
    with suppress(asyncio.CancelledError):
        async with (
            run_deployment(serve_replica, "prefix", port, admin_port) as deployment,
            aiohttp.ClientSession() as session,
        ):
            async with run_deployment(serve_replica, "round_robin", 0, 0) as baseline:
                await _compare_policies([baseline, deployment], session, console)
            console.print(format_usage_instructions(deployment, port), soft_wrap=True)
            async with asyncio.TaskGroup() as task_group:
                traffic_task = task_group.create_task(run_background_traffic(session, deployment.url))
                await deployment.router_process.wait()
                traffic_task.cancel()
            if deployment.router_process.returncode:
                raise deployment.create_error("stopped")


async def _compare_policies(
    deployments: list[Deployment], session: aiohttp.ClientSession, console: Console
) -> None:
    stats_by_policy = {deployment.policy: TrafficStats() for deployment in deployments}
    with Live(
        console=console, get_renderable=lambda: build_comparison_table(stats_by_policy), refresh_per_second=8
    ):
        for deployment in deployments:
            await deployment.wait_until_ready(session)
        async with asyncio.TaskGroup() as task_group:
            for conversation_id in range(CONVERSATION_COUNT):
                for deployment in deployments:
                    stats = stats_by_policy[deployment.policy]
                    task_group.create_task(
                        run_conversation(session, deployment.url, conversation_id, stats, MEAN_PAUSE_S)
                    )
                await asyncio.sleep(CONVERSATION_START_INTERVAL_S)
