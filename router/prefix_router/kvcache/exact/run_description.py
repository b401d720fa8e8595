"""Converts a Run's checkpoint masks to the RunUpdate that the worker receives."""

from prefix_router.kvcache.exact.run_tree import Run
from prefix_router.kvcache.exact.updates import WHOLE_RUN, RunUpdate, Window


def describe_run(run: Run, main_group: int, windows: dict[Window, list[int]]) -> RunUpdate:
    gpu_mask, cpu_mask, storage_mask = run.list_tier_masks(main_group)
    gpu_count, missing_depth = gpu_mask.bit_length(), 0
    if missing_mask := (run.removed_mask & ~(cpu_mask | storage_mask)) >> gpu_count << gpu_count:
        missing_bit = missing_mask & -missing_mask
        missing_depth = run.start + missing_bit.bit_length()
        cpu_mask, storage_mask = cpu_mask & missing_bit - 1, storage_mask & missing_bit - 1
    if gpu_count == run.checkpoint_mask.bit_length():
        gpu_count = WHOLE_RUN
    local_count = max(gpu_count, cpu_mask.bit_length())
    cached_count = max(local_count, storage_mask.bit_length())
    return RunUpdate(
        run.id,
        run.parent_id,
        run.start,
        gpu_count and run.start + gpu_count,
        local_count and run.start + local_count,
        cached_count and run.start + cached_count,
        missing_depth,
        [_encode_state_masks(run, groups) for groups in windows.values()],
    )


def _encode_state_masks(run: Run, groups: list[int]) -> tuple[bytes, bytes]:
    """The blocks for which all of `groups` have state: in the GPU, and in any tier."""
    gpu_mask = cached_mask = run.checkpoint_mask
    for group in groups:
        group_gpu_mask, cpu_mask, storage_mask = run.list_tier_masks(group)
        gpu_mask &= group_gpu_mask
        cached_mask &= group_gpu_mask | cpu_mask | storage_mask
    byte_count = (cached_mask.bit_length() + 7) // 8
    return gpu_mask.to_bytes(byte_count), cached_mask.to_bytes(byte_count)
