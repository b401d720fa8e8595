import pytest

from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import run_simulation
from prefix_router.simulation.workload import Workload, WorkloadRequest


@pytest.mark.parametrize("policy", ["lmetric", "dynamo"])
def test_cache_reading_baselines_return_to_a_prefix_that_is_only_in_a_cpu_tier(policy):
    prompts = [list(range(start, start + 15)) for start in range(0, 600, 15)]
    requests = [WorkloadRequest(1, block_ids, 15 * 64, 1, 0) for block_ids in prompts * 2]
    workload = Workload("test", 1, "users", 100, 64, lambda: [iter(requests)])
    profile = EngineProfile(cache_tokens=1024, cpu_cache_tokens=100_000)

    replicas = [record.replica for record in run_simulation(workload, policy, [profile] * 4).records]

    assert replicas[:40] == replicas[40:] and len(set(replicas)) == 4
