from loadtests.support.goodput.runner import run_workload
from loadtests.support.peers import PREFIX_ROUTER
from prefix_router.simulation.workload import Workload, WorkloadRequest


async def test_run_through_a_router_process_scores_requests_and_cache_hits(tmp_path):
    requests = [WorkloadRequest(0, [1, 2, 3], 1100, 5, 0), WorkloadRequest(20, [1, 2, 4], 1280, 5, 0)]
    workload = Workload("test", 1, "users", 100, 512, lambda: [iter(requests)])
    score = (await run_workload(workload, PREFIX_ROUTER, 2, 20, 0, tmp_path)).score
    assert (score.request_count, score.failed_count, score.hit_rate) == (1, 0, 0.8)


async def test_a_cpu_tier_serves_a_prefix_that_the_gpu_cache_evicted(tmp_path):
    first_block_ids = [0, 1000, 2000, 3000, 4000, 0]  # Five prompts exceed the GPU cache.
    requests = [
        WorkloadRequest(0, list(range(start, start + 200)), 200 * 512, 1, 0) for start in first_block_ids
    ]
    workload = Workload("test", 1, "users", 200, 512, lambda: [iter(requests)], warm_up_fraction=0)
    result = await run_workload(workload, PREFIX_ROUTER, 1, 30, 0, tmp_path, cpu_tier_ratio=3)
    assert (result.score.request_count, result.score.hit_rate) == (6, 1 / 6)
    assert result.forwarding_delay_p99_s > 0
