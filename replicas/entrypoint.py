"""Replaces itself with `vllm serve ARGUMENTS`, adding a CPU tier. The entrypoint of a Compose replica.

REPLICA_COUNT is the number of replicas that share the host. CPU_TIER_GIB overrides the size; 0 means no tier.
It runs on the Python of vLLM's image, and uses only the standard library.
"""

import os
import sys
import tempfile
from pathlib import Path

from replicas.start import build_tier_flags, find_vllm_option, size_cpu_tier

CONNECTOR_OPTIONS = "kv-offloading-size|kv-transfer-config"


def read_integer_variable(name: str, minimum: int) -> int:
    value = os.environ.get(name, "")
    if not value.isdecimal() or int(value) < minimum:
        sys.exit(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def size_container_tier(vllm_flags: list[str]) -> tuple[int, str]:
    if os.environ.get("CPU_TIER_GIB") and not find_vllm_option(CONNECTOR_OPTIONS, vllm_flags):
        return read_integer_variable("CPU_TIER_GIB", 0), "CPU_TIER_GIB is set"
    # When one container restarts, the others already hold their tiers. Dividing the remaining memory by
    # REPLICA_COUNT again would shrink this one, so it keeps its previous size if that still fits.
    size_path = Path(tempfile.gettempdir(), "cpu-tier-gib")
    previous_gib = int(size_path.read_text() or 0) if size_path.exists() else 0
    if 0 < previous_gib <= size_cpu_tier(vllm_flags, 1, None)[0]:
        return previous_gib, "as before the restart"
    tier_gib, reason = size_cpu_tier(vllm_flags, read_integer_variable("REPLICA_COUNT", 1), None)
    size_path.write_text(str(tier_gib))
    return tier_gib, reason


if __name__ == "__main__":
    os.execvp("vllm", ["vllm", "serve", *sys.argv[1:], *build_tier_flags(*size_container_tier(sys.argv[1:]))])
