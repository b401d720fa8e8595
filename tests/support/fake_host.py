"""A fake GPU host: `nvidia-smi` and `vllm` executables, and the files that describe its memory."""

import json
import os
import subprocess
import sys

from loadtests.support.processes import TIMEOUT_S
from tests.support import ROOT


class FakeHost:
    def __init__(self, root):
        self.root = root
        self.search_path = f"{root / 'bin'}:{os.environ['PATH']}"
        self._write_executable(
            "vllm", f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))"
        )
        self.set_gpu_sizes("81920")
        self.set_available_memory(1000)
        self.write_file("proc/self/cgroup", "0::/\n")
        (root / "dev/shm").mkdir(parents=True)

    def write_file(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(str(content))

    def set_gpu_sizes(self, sizes_mib):
        self._write_executable("nvidia-smi", f"#!/bin/sh\nset -f\nprintf '%s\\n' {sizes_mib}")

    def set_available_memory(self, size_gib):
        self.write_file("proc/meminfo", f"MemTotal:   9999999999 kB\nMemAvailable:   {size_gib << 20} kB\n")

    def capture_vllm_arguments(self, command, env):
        """Runs `command`, and returns the arguments that it passes to `vllm`."""
        env = os.environ | {"PATH": self.search_path, "TMPDIR": str(self.root)} | env
        output = subprocess.check_output(command, env=env, cwd=ROOT, text=True, timeout=TIMEOUT_S)
        return json.loads(output.splitlines()[-1])

    def _write_executable(self, name, script):
        self.write_file(f"bin/{name}", script)
        (self.root / "bin" / name).chmod(0o755)
