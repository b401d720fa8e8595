"""Verifies traffic through three routers while replicas, routers and Redis are killed, frozen and restarted.

`python -m loadtests.chaos`. The seed determines the traffic and the order, target and duration of the faults,
but not how they interleave. It runs on loopback, and exits with status 1 if any invariant is violated.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

import uvloop

from loadtests.support.chaos.cluster import run_cluster
from loadtests.support.chaos.invariants import check_invariants
from loadtests.support.chaos.runner import ChaosResult, ChaosRun
from loadtests.support.markdown_table import print_heading, print_row
from prefix_router.proxy.process_tuning import tune_process


def run_chaos(
    seed: int, min_request_count: int, max_fault_duration_s: float, timeout_s: float
) -> ChaosResult:
    with tempfile.TemporaryDirectory() as directory, run_cluster(Path(directory)) as cluster:
        chaos_run = ChaosRun(cluster, seed, min_request_count, max_fault_duration_s)
        result = chaos_run.result
        result.open_file_counts.append(cluster.get_long_lived_router_process().num_fds())
        try:
            uvloop.run(asyncio.wait_for(chaos_run.run(), timeout_s))
            check_invariants(cluster, result)
        except TimeoutError:
            result.violations.append(f"the run timed out after {timeout_s:g} s")
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=110_000, help="minimum number of requests")
    parser.add_argument("--longest-fault", type=float, default=8, metavar="SECONDS")
    parser.add_argument("--limit", type=float, default=900, metavar="SECONDS", help="timeout of the run")
    options = parser.parse_args()
    tune_process()
    result = run_chaos(options.seed, options.requests, options.longest_fault, options.limit)
    print_heading(f"Seed {options.seed}", "Count")
    print_row("Requests", f"{result.request_counts.total():,}")
    for label, count in [*result.request_counts.most_common(), *sorted(result.fault_counts.items())]:
        print_row(label, f"{count:,}")
    memory_samples = (f"{memory_mb:.0f}" for memory_mb in result.memory_samples_mb)
    print("\nMB of the router that is never killed, by tenths:", *memory_samples)
    print("Its open files, before and after:", *result.open_file_counts)
    print(*result.violations or ["No invariant was violated, and load is back at zero."], sep="\n")
    sys.exit(bool(result.violations))


if __name__ == "__main__":
    main()
