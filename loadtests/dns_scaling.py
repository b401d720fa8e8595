"""Scales the replicas from 2 to 6 to 3 through DNS while conversations are running.

`python -m loadtests.dns_scaling`. Simulated replicas listen on 127.0.0.1 to 127.0.0.6, and a fake resolver
returns their addresses. As in Kubernetes, a removed replica is stopped shortly after it has left DNS.
It exits with status 1 if a request fails, or if conversations move off replicas that are still in DNS.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import aiohttp
import uvloop

from loadtests.support.conversation import Conversation
from loadtests.support.fake_dns import HOST
from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.processes import (
    ROUTER_COMMAND,
    Argument,
    Process,
    find_free_port,
    is_url_ok,
    run_process,
)
from loadtests.support.servers import run_router
from prefix_router.config.schema import hash_url

REPLICA_COUNTS = (2, 6, 3)
PHASE_DURATION_S = 12.0
TERMINATION_DELAY_S = 6.0  # Between a replica's removal from DNS and its termination.
USER_COUNT = 30
TURNS_PER_CONVERSATION = 8
MAX_THINK_TIME_S = 0.6
RUN_TIMEOUT_S = 120
MIN_AFFINITY_RATE = 0.95


@dataclass
class Phase:
    replica_names: set[str]  # The replicas in DNS.
    served_counts: Counter[str] = field(default_factory=Counter)
    failed_count: int = 0
    # For each turn whose previous replica is still in DNS, whether that replica served it.
    affinity_hits: list[bool] = field(default_factory=list)

    @property
    def affinity_rate(self) -> float:
        return sum(self.affinity_hits) / len(self.affinity_hits)

    @property
    def has_passed(self) -> bool:
        is_every_replica_used = self.replica_names <= self.served_counts.keys()
        return not self.failed_count and self.affinity_rate >= MIN_AFFINITY_RATE and is_every_replica_used


class ScalingRun:
    def __init__(self, replicas: dict[str, Process], port: int, addresses_path: Path) -> None:
        self.phases: list[Phase] = []
        self._replicas, self._port, self._addresses_path = replicas, port, addresses_path
        self._is_finished = False

    def scale_to(self, replica_count: int) -> None:
        addresses = list(self._replicas)[:replica_count]
        temporary_path = self._addresses_path.with_suffix(".tmp")
        temporary_path.write_text(" ".join(addresses))
        temporary_path.replace(self._addresses_path)
        self.phases.append(
            Phase({f"pool.{hash_url(f'http://{address}:{self._port}')}" for address in addresses})
        )

    async def run(self, url: str) -> None:
        conversation_ids = count()
        async with (
            asyncio.timeout(RUN_TIMEOUT_S),
            aiohttp.ClientSession() as session,
            asyncio.TaskGroup() as tasks,
        ):
            for user_index in range(USER_COUNT):
                tasks.create_task(self._run_user(session, url, conversation_ids, random.Random(user_index)))
            for replica_count in REPLICA_COUNTS[1:]:
                await asyncio.sleep(PHASE_DURATION_S)
                self.scale_to(replica_count)
            await asyncio.sleep(TERMINATION_DELAY_S)
            for replica in list(self._replicas.values())[REPLICA_COUNTS[-1] :]:
                replica.kill()
            await asyncio.sleep(PHASE_DURATION_S - TERMINATION_DELAY_S)
            self._is_finished = True

    async def _run_user(
        self, session: aiohttp.ClientSession, url: str, conversation_ids: count[int], rng: random.Random
    ) -> None:
        conversation = Conversation(next(conversation_ids))
        while not self._is_finished:
            await asyncio.sleep(rng.uniform(0, MAX_THINK_TIME_S))
            if len(conversation.replica_names) == TURNS_PER_CONVERSATION:
                conversation = Conversation(next(conversation_ids))
            phase = self.phases[-1]
            try:
                await conversation.send_turn(session, url)
            except aiohttp.ClientError:
                phase.failed_count += 1
                continue
            *previous_names, replica_name = conversation.replica_names
            phase.served_counts[replica_name] += 1
            if previous_names and previous_names[-1] in phase.replica_names:
                phase.affinity_hits.append(previous_names[-1] == replica_name)


def _start_replica(stack: ExitStack, address: str, port: int) -> Process:
    command: list[Argument] = [*ROUTER_COMMAND, "replica", "--host", address, "--port", port]
    return stack.enter_context(
        run_process(command, is_ready=lambda: is_url_ok(f"http://{address}:{port}/health"))
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with ExitStack() as stack:
        directory, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), find_free_port()
        addresses = [f"127.0.0.{index + 1}" for index in range(max(REPLICA_COUNTS))]
        addresses_path = directory / "addresses"
        replicas = {address: _start_replica(stack, address, port) for address in addresses}
        scaling_run = ScalingRun(replicas, port, addresses_path)
        scaling_run.scale_to(REPLICA_COUNTS[0])
        config = {"replicas": [{"url": f"dns+http://{HOST}:{port}", "name": "pool"}]}
        program: list[Argument] = [sys.executable, "-m", "loadtests.support.fake_dns", addresses_path]
        router = stack.enter_context(run_router(config, directory, program=program))
        uvloop.run(scaling_run.run(router.url))
    print_heading("Replicas in DNS", "Of them used", "Requests", "Failed", "Turns that stayed")
    for phase in scaling_run.phases:
        print_row(
            len(phase.replica_names),
            len(phase.replica_names & phase.served_counts.keys()),
            f"{phase.served_counts.total() + phase.failed_count:,}",
            phase.failed_count,
            f"{phase.affinity_rate:.1%}",
        )
    sys.exit(not all(phase.has_passed for phase in scaling_run.phases))


if __name__ == "__main__":
    main()
