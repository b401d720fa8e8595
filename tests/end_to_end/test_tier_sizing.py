"""Tests how replicas/ sizes the CPU tier, on a fake host with GPUs of 80 GiB."""

import ast
import shutil
import signal
import sys
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from replicas import entrypoint, start
from replicas.start import GIB
from tests.support import ROOT


@pytest.fixture
def host(fake_host, monkeypatch):
    fake_host.free_shm_gib = 1000
    monkeypatch.setattr(start, "FILESYSTEM_ROOT", fake_host.root)
    monkeypatch.setattr(tempfile, "tempdir", str(fake_host.root))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=fake_host.free_shm_gib * GIB))
    monkeypatch.setenv("PATH", fake_host.search_path)
    monkeypatch.setenv("REPLICA_COUNT", "2")
    for name in "PYTORCH_CUDA_ALLOC_CONF", "CPU_TIER_GIB":
        monkeypatch.delenv(name, raising=False)
    return fake_host


@pytest.mark.parametrize(
    ("memory_gib", "shm_gib", "replica_count", "expected_gib", "expected_reason"),
    [
        (500, 1000, 2, 192, "available memory"),
        (500, 250, 2, 124, "/dev/shm"),
        (2000, 1000, 1, 320, "4 times GPU memory"),
        (500, 1000, 8, 0, "available memory allows 42 GiB"),
        (500, 0, 1, 0, "/dev/shm allows 0 GiB"),
    ],
)
def test_tightest_limit_sets_the_size(
    host, memory_gib, shm_gib, replica_count, expected_gib, expected_reason
):
    host.set_available_memory(memory_gib)
    host.free_shm_gib = shm_gib
    tier_gib, reason = start.size_cpu_tier([], replica_count, "0")
    assert tier_gib == expected_gib and expected_reason in reason


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(0, 4096), st.integers(0, 2048), st.integers(1, 8), st.integers(1, 4), st.integers(8, 192))
def test_tiers_fit_the_host_and_exceed_the_gpu_cache(
    host, memory_gib, shm_gib, replica_count, gpu_count, gpu_gib
):
    host.set_available_memory(memory_gib)
    host.set_gpu_sizes(f"{1024 * gpu_gib} " * gpu_count)
    host.free_shm_gib = shm_gib
    if tier_gib := start.size_cpu_tier([], replica_count, None)[0]:
        assert replica_count * (tier_gib + start.ENGINE_GIB_PER_GPU * gpu_count) < memory_gib
        assert replica_count * tier_gib < shm_gib
        assert tier_gib >= start.MIN_TIER_RATIO * gpu_gib * gpu_count


@pytest.mark.parametrize(
    ("cgroup_line", "directory", "limit_file", "usage_file", "stat_name"),
    [
        ("0::/pod/container", "pod", "memory.max", "memory.current", "inactive_file"),
        ("0::/", ".", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/docker/id",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_cgroup_headroom_bounds_available_memory(
    host, cgroup_line, directory, limit_file, usage_file, stat_name
):
    host.write_file("proc/self/cgroup", f"5:cpu:/other\n{cgroup_line}\n")
    host.write_file("sys/fs/cgroup/pod/container/memory.max", "max\n")
    host.write_file(f"sys/fs/cgroup/{directory}/{limit_file}", 200 * GIB)
    host.write_file(f"sys/fs/cgroup/{directory}/{usage_file}", 50 * GIB)
    host.write_file(f"sys/fs/cgroup/{directory}/memory.stat", f"anon 1\n{stat_name} {20 * GIB}\n")
    assert start.read_available_memory_gib() == 170


@pytest.mark.parametrize(
    "flags",
    [
        ["--kv-offloading-size", "8"],
        ["--kv_offloading_size=8"],
        ["--kv-transfer-config", "{}"],
        ["--kv-transfer-config.kv_role=kv_both"],
        ["--cpu-offload-gb", "10"],
    ],
)
def test_conflicting_vllm_flag_disables_the_default(host, flags):
    assert start.size_cpu_tier(flags, 1, "0")[0] == 0


@pytest.mark.parametrize(
    ("line", "expected_gib"), [("kv_offloading_size: 8", 0), ("# kv-offloading-size", 320)]
)
def test_vllm_config_file_is_searched_for_conflicts(host, line, expected_gib):
    host.write_file("vllm.yaml", f"dtype: auto\n{line}\n")
    assert start.size_cpu_tier(["--config", str(host.root / "vllm.yaml")], 1, "0")[0] == expected_gib


def test_unsupported_host_gets_no_tier(host, monkeypatch):
    (host.root / "proc/meminfo").unlink()
    assert start.size_cpu_tier([], 1, "0") == (0, f"cannot read {host.root}/proc/meminfo")
    host.set_gpu_sizes("[N/A]")
    assert start.size_cpu_tier([], 1, "0") == (0, "nvidia-smi reports no GPU memory size")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert "PYTORCH_CUDA_ALLOC_CONF" in start.size_cpu_tier([], 1, "0")[1]


@pytest.mark.parametrize(
    ("arguments", "expected_flags"),
    [([], ["--kv-offloading-size=192"] * 2), (["--no-cpu-tier"], []), (["--cpu", "2"], [])],
)
def test_start_script_divides_the_host_among_its_replicas(host, monkeypatch, arguments, expected_flags):
    host.set_available_memory(500)
    flags = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(sys, "argv", ["start.py", "model", "--logs", str(host.root), *arguments])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(start, "start_replica", lambda _, replica_flags, *__: flags.extend(replica_flags))
    monkeypatch.setattr(start, "monitor_replicas", list.clear)
    start.main()
    assert [flag for flag in flags if flag.startswith("--kv-offloading-size")] == expected_flags


def test_restarted_container_keeps_its_size_while_that_fits(host):
    host.free_shm_gib = 300
    assert entrypoint.size_container_tier([])[0] == 149
    host.free_shm_gib -= 149  # The other replica's tier.
    assert entrypoint.size_container_tier([])[0] == 149
    host.free_shm_gib = 140
    assert entrypoint.size_container_tier([])[0] == 69


def test_container_size_variable_is_validated_and_yields_to_vllm_flags(host, monkeypatch):
    monkeypatch.setenv("CPU_TIER_GIB", "0")
    assert entrypoint.size_container_tier([])[0] == 0
    monkeypatch.setenv("CPU_TIER_GIB", "50")
    assert entrypoint.size_container_tier([])[0] == 50
    assert entrypoint.size_container_tier(["--kv-transfer-config={}"])[0] == 0
    monkeypatch.setenv("CPU_TIER_GIB", "50G")
    with pytest.raises(SystemExit, match="CPU_TIER_GIB must be an integer"):
        entrypoint.size_container_tier([])


@pytest.mark.parametrize("name", ["start.py", "entrypoint.py"])
def test_script_parses_on_the_older_python_of_a_vllm_image(name):
    ast.parse((ROOT / "replicas" / name).read_text(), feature_version=(3, 12))
