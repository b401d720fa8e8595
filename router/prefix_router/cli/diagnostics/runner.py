"""Resolves the configured DNS names, then checks every replica and Redis concurrently."""

import asyncio

from prefix_router.cli.diagnostics.redis_checks import check_redis
from prefix_router.cli.diagnostics.replica_checks import check_replica
from prefix_router.cli.diagnostics.result import CheckResult
from prefix_router.cluster import probes
from prefix_router.cluster.discovery import Discovery
from prefix_router.config.schema import Config


async def run_network_checks(config: Config) -> list[CheckResult]:
    discovery = Discovery()
    await discovery.resolve_new_hosts(config.replicas)
    dns_failures = [
        CheckResult(host, errors=[f"Has no addresses: {error}. Start its replicas, or correct the name."])
        for host, error in discovery.errors.items()
    ]
    async with probes.create_session() as session:
        checks = [
            check_replica(session, server, config) for server in discovery.list_servers(config.replicas)
        ]
        if config.redis:
            checks.append(check_redis(config.redis))
        return dns_failures + await asyncio.gather(*checks)
