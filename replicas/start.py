#!/usr/bin/env python3
"""Starts one vLLM replica per GPU with the flags that the router needs, and stops them all on Ctrl-C.

    replicas/start.py Qwen/Qwen3-8B [any further flags of `vllm serve`]

It needs `vllm` on the PATH, and uses only the standard library.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

DRAIN_TIMEOUT_S = 600  # Without --shutdown-timeout, SIGTERM aborts every running request.
VLLM_FLAGS = [
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    f"--shutdown-timeout={DRAIN_TIMEOUT_S}",
]
CPU_CACHE_BYTES = "2G"
CPU_MEMORY_FRACTION = 0.5  # The fraction of memory for all CPU replicas combined.

GIB = 1 << 30
FILESYSTEM_ROOT = Path("/")
USABLE_MEMORY_FRACTION = 0.8  # Of the available host memory. The tier is pinned, so it cannot be reclaimed.
ENGINE_GIB_PER_GPU = 8  # Host memory reserved for vLLM's own processes.
ENGINE_SHM_GIB = 1  # /dev/shm reserved for one replica's message queues.
MIN_TIER_RATIO = 0.8  # Of GPU memory: the likely GPU cache size. The tier repeats that cache's contents.
MAX_TIER_RATIO = 4  # Of GPU memory. Bounds the time that vLLM takes to pin the tier.
# vLLM options that configure a tier, conflict with one, or take host memory themselves.
TIER_OPTIONS = "kv-offloading-size|kv-offloading-backend|kv-transfer-config|cpu-offload-gb|enable-sleep-mode"
CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"


@dataclass(frozen=True)
class DeviceAssignment:
    """The devices of one replica, and the environment and flags that select them."""

    label: str
    env: dict[str, str]
    flags: list[str]


@dataclass(frozen=True)
class Replica:
    label: str
    url: str
    log_path: Path
    process: subprocess.Popen[bytes]

    def format_exit_report(self) -> str:
        log_tail = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-20:])
        status = self.process.poll()
        return f"{log_tail}\nThe replica on {self.label} ended with status {status}: {self.log_path}"


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1, help="GPUs for each replica")
    parser.add_argument("--cpu", type=int, metavar="N", help="run N replicas on the CPU build of vLLM")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8001, help="first of the replicas' consecutive ports")
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="directory for the replicas' logs")
    parser.add_argument("--no-cpu-tier", action="store_true", help="do not offload KV blocks to host memory")
    parser.add_argument("--kv-events", choices=["ipc", "tcp", "off"], default="ipc", help="their transport")
    return parser.parse_known_args()


def query_gpus(field: str, *selection: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *selection]
    result = subprocess.run(query, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.split()


def list_visible_gpus() -> list[str]:
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return visible_devices.replace(",", " ").split()
    return query_gpus("index")


def build_gpu_assignments(gpus_per_replica: int) -> list[DeviceAssignment]:
    gpus = list_visible_gpus()
    if not 1 <= gpus_per_replica <= len(gpus):
        sys.exit(f"Found {len(gpus)} GPUs, and a replica needs {gpus_per_replica}. With no GPU, use --cpu 2.")
    groups = [
        ",".join(gpus[end - gpus_per_replica : end])
        for end in range(gpus_per_replica, len(gpus) + 1, gpus_per_replica)
    ]
    flags = ["--tensor-parallel-size", str(gpus_per_replica)]
    return [DeviceAssignment(f"GPU {group}", {"CUDA_VISIBLE_DEVICES": group}, flags) for group in groups]


def build_cpu_assignments(replica_count: int) -> list[DeviceAssignment]:
    """Divide the CPU among the replicas. By default each binds to all cores and takes most of the memory."""
    if replica_count < 1:
        sys.exit("--cpu takes the number of replicas, such as 2.")
    thread_count = max(1, (os.cpu_count() or 1) // replica_count)
    env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(thread_count)}
    flags = ["--kv-cache-memory-bytes", CPU_CACHE_BYTES]
    flags += ["--gpu-memory-utilization", f"{CPU_MEMORY_FRACTION / replica_count:.3f}"]
    return [DeviceAssignment(f"CPU share {index + 1}", env, flags) for index in range(replica_count)]


def find_vllm_option(pattern: str, vllm_flags: list[str]) -> str | None:
    """The first option name that matches `pattern`, in `vllm_flags` or in the file of their --config."""
    lines = list(vllm_flags)
    with suppress(ValueError, IndexError, OSError):
        lines += Path(vllm_flags[vllm_flags.index("--config") + 1]).read_text().splitlines()
    match = re.search(rf"^-*({pattern})(?![\w-])", "\n".join(lines).replace("_", "-"), re.MULTILINE)
    return match[1] if match else None


def read_counter(path: Path, name: str) -> int:
    match = re.search(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def read_available_memory_gib() -> float:
    """MemAvailable, or the headroom of this process's cgroup or of an ancestor if that is less."""
    limits = [1024 * read_counter(FILESYSTEM_ROOT / "proc/meminfo", "MemAvailable")]
    cgroups = (FILESYSTEM_ROOT / "proc/self/cgroup").read_text()
    for controller, cgroup in re.findall(r"^\d+:(memory|):/(.*)", cgroups, re.MULTILINE):
        mount, limit_file, usage_file, reclaimable_name = CGROUP_V1 if controller else CGROUP_V2
        for ancestor in Path(cgroup), *Path(cgroup).parents:
            directory = FILESYSTEM_ROOT / mount / ancestor
            with suppress(OSError, ValueError):  # Not mounted, or the limit is "max".
                limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                limits.append(limit - usage + read_counter(directory / "memory.stat", reclaimable_name))
    return min(limits) / GIB


def size_cpu_tier(vllm_flags: list[str], replica_count: int, gpus: str | None) -> tuple[int, str]:
    """GiB for each replica, or 0, and the reason. `gpus` lists one replica's GPUs; None means all."""
    if option := find_vllm_option(TIER_OPTIONS, vllm_flags):
        return 0, f"--{option} is set"
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        return 0, "vLLM rejects it with expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF"
    gpu_sizes_mib = query_gpus("memory.total", *([f"--id={gpus}"] if gpus else []))
    if not (gpu_sizes_mib and all(map(str.isdigit, gpu_sizes_mib))):
        return 0, "nvidia-smi reports no GPU memory size"
    gpu_gib = sum(map(int, gpu_sizes_mib)) / 1024
    try:
        memory_gib = USABLE_MEMORY_FRACTION * read_available_memory_gib() / replica_count
        shm_gib = shutil.disk_usage(FILESYSTEM_ROOT / "dev/shm").free / GIB / replica_count
    except OSError as error:
        return 0, f"cannot read {error.filename}"
    limit_gib, limit_name = min(
        (memory_gib - ENGINE_GIB_PER_GPU * len(gpu_sizes_mib), "available memory"),
        (shm_gib - ENGINE_SHM_GIB, "free space in /dev/shm"),
        (MAX_TIER_RATIO * gpu_gib, f"{MAX_TIER_RATIO} times GPU memory"),
    )
    tier_gib, cache_gib = max(0, int(limit_gib)), MIN_TIER_RATIO * gpu_gib
    if tier_gib < cache_gib:
        return 0, f"{limit_name} allows {tier_gib} GiB, less than a GPU cache of about {cache_gib:.0f} GiB"
    return tier_gib, f"limited by {limit_name}"


def build_tier_flags(tier_gib: int, reason: str) -> list[str]:
    print(f"Default CPU tier: {f'{tier_gib} GiB per replica' if tier_gib else 'off'} ({reason}).", flush=True)
    return [f"--kv-offloading-size={tier_gib}"] if tier_gib else []


def select_event_transport(options: argparse.Namespace, vllm_flags: list[str]) -> str:
    if find_vllm_option("kv-events-config", vllm_flags):
        return "off"
    if options.kv_events == "ipc" and find_vllm_option("data-parallel-size|dp", vllm_flags):
        print("KV events are off: data-parallel ranks need --kv-events tcp.", flush=True)
        return "off"
    if options.kv_events == "tcp" and options.host in ("", "0.0.0.0"):
        sys.exit("--kv-events tcp needs a --host that names one interface.")
    return str(options.kv_events)


def build_event_flags(transport: str, socket_prefix: Path) -> list[str]:
    """vLLM binds tcp://*:0 to a free port on VLLM_HOST_IP. To any other tcp://HOST:PORT it would connect."""
    endpoint, replay_endpoint = (
        "tcp://*:0" if transport == "tcp" else f"ipc://{socket_prefix}-{name}" for name in ("live", "replay")
    )
    config = {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": replay_endpoint}
    return [] if transport == "off" else [f"--kv-events-config={json.dumps(config)}"]


def start_replica(
    options: argparse.Namespace, extra_flags: list[str], assignment: DeviceAssignment, port: int
) -> Replica:
    try:
        socket.create_server((options.host, port)).close()
    except OSError as error:
        sys.exit(f"Cannot listen on {options.host}:{port} ({error.strerror}). Choose another --port.")
    address = ["--host", options.host, "--port", str(port)]
    command = ["vllm", "serve", options.model, *address, *VLLM_FLAGS, *assignment.flags, *extra_flags]
    log_path = options.logs / f"vllm-{port}.log"
    with log_path.open("wb") as log_file:
        # Start a new session, so that Ctrl-C does not terminate the engine core before it has drained.
        env = os.environ | assignment.env
        if options.kv_events == "tcp":
            env["VLLM_HOST_IP"] = socket.gethostbyname(options.host)
        process = subprocess.Popen(command, env=env, stdout=log_file, stderr=log_file, start_new_session=True)
    print(f"Starting on {assignment.label}, port {port}; its log is {log_path}", flush=True)
    return Replica(assignment.label, f"http://{options.host}:{port}", log_path, process)


def is_healthy(replica: Replica) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{replica.url}/health", timeout=5):
            return True
    except OSError:
        return False


def monitor_replicas(replicas: list[Replica]) -> None:
    """Exit if any replica fails to start. After start-up, exit only when every replica has exited."""
    while not all(map(is_healthy, replicas)):
        for replica in replicas:
            if replica.process.poll() is not None:
                sys.exit(replica.format_exit_report())
        time.sleep(0.5)
    replica_options = " ".join(f"--replica {replica.url}" for replica in replicas)
    print(f"Ready. Start the router with:\n\n  prefix-router serve {replica_options}\n", flush=True)
    running = list(replicas)
    while running:
        time.sleep(0.5)
        for replica in [replica for replica in running if replica.process.poll() is not None]:
            print(replica.format_exit_report(), file=sys.stderr)
            running.remove(replica)
    sys.exit("Every replica has exited.")


def stop_replicas(replicas: list[Replica]) -> None:
    """Wait for the replicas to drain, which vLLM bounds by --shutdown-timeout. A second signal kills them."""
    for replica in replicas:
        replica.process.terminate()
    try:
        for replica in replicas:
            replica.process.wait()
    except KeyboardInterrupt:
        for replica in replicas:
            if replica.process.poll() is None:
                os.killpg(replica.process.pid, signal.SIGKILL)


def main() -> None:
    options, extra_flags = parse_arguments()
    if not shutil.which("vllm"):
        sys.exit("`vllm` is not on the PATH. Install it on Python 3.14 with: pip install '.[replicas]'")
    assignments = (
        build_gpu_assignments(options.tensor_parallel_size)
        if options.cpu is None
        else build_cpu_assignments(options.cpu)
    )
    transport = select_event_transport(options, extra_flags)
    if options.cpu is None and not options.no_cpu_tier:  # vLLM's CPU backend cannot offload.
        tiers = [
            size_cpu_tier(extra_flags, len(assignments), assignment.env["CUDA_VISIBLE_DEVICES"])
            for assignment in assignments
        ]
        extra_flags = build_tier_flags(*min(tiers)) + extra_flags
    options.logs.mkdir(parents=True, exist_ok=True)
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(signal_number, signal.default_int_handler)
    replicas: list[Replica] = []
    # Mode 0700, since events contain prompt tokens. TMPDIR may exceed the 107 bytes of a socket's path.
    socket_directory = Path(tempfile.mkdtemp(prefix="kv-events-", dir="/tmp"))
    try:
        for port, assignment in enumerate(assignments, options.port):
            event_flags = build_event_flags(transport, socket_directory / str(port))
            replicas.append(start_replica(options, event_flags + extra_flags, assignment, port))
        monitor_replicas(replicas)
    except KeyboardInterrupt:
        print("Stopping once running requests have finished. Press Ctrl-C again to abort them.", flush=True)
    finally:
        stop_replicas(replicas)
        shutil.rmtree(socket_directory, ignore_errors=True)


if __name__ == "__main__":
    main()
