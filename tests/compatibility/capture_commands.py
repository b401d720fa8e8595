"""Captures the output of `simulate` and the structure of the files that `measure` writes."""

import json
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from loadtests.support.processes import TIMEOUT_S, find_free_port, is_port_open, run_process
from tests.compatibility.golden_files import infer_schema

TESTS_DIRECTORY = Path(__file__).parent.parent
RELEASED_RECORDING = "recording/recording-v1.jsonl"  # Both are relative to TESTS_DIRECTORY.
RELEASED_PROFILE = "profiler/profile-v1.json"

SIMULATE_CASES = {
    "policies": "chat --policy prefix,ring,least_load,round_robin --replicas 4 --cache-tokens 100000 "
    "--load 80 --duration 60 --seed 1",
    "baseline_policies": "chat --policy sglang-router,smg,vllm-router,lmetric,dynamo --replicas 4 "
    "--cache-tokens 100000 --load 120 --duration 40 --seed 2",
    "overload": "chat --policy prefix --replicas 2 --cache-tokens 40000 --load 60 --duration 90 "
    "--max-hold 10 --seed 3",
    "large_fleet_documents": "documents --policy prefix,ring --replicas 20 --load 25 --duration 30 --seed 4",
    "large_fleet_overload": "chat --policy prefix --replicas 18 --cache-tokens 20000 --load 200 "
    "--duration 20 --max-hold 5 --seed 5",
    "deadline": "documents --policy prefix --deadline 5 --replicas 2 --load 4 --duration 30 --seed 6",
    "recording": RELEASED_RECORDING,
    "profile": f"chat --profile {RELEASED_PROFILE} --policy prefix --replicas 2 --load 2 --duration 300",
}


def build_release_command(executable):
    """Unsets PYTHONPATH, through which `executable` would import the current code instead of its own."""
    return ["env", "-u", "PYTHONPATH", str(Path(executable).absolute())]


def run_command(program, *arguments):
    """Returns stdout."""
    command = [*program, *map(str, arguments)]
    result = subprocess.run(command, cwd=TESTS_DIRECTORY, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def run_mock_engine(program, *options):
    """Yields the URL of `program replica`."""
    port = find_free_port()
    command = [*program, "replica", f"--port={port}", "--speed=20", *options]
    with run_process(command, is_ready=lambda: is_port_open(port)):
        yield f"http://127.0.0.1:{port}"


def run_simulate_case(program, directory, name):
    json_path = directory / f"{name}.json"
    stdout = run_command(program, "simulate", *shlex.split(SIMULATE_CASES[name]), "--json", json_path)
    return {"stdout": stdout.split("\n"), "json": json.loads(json_path.read_text())}


def capture_simulate(program, directory):
    return {name: run_simulate_case(program, directory, name) for name in SIMULATE_CASES}


def capture_measure(program, directory):
    with run_mock_engine(program, "--max-model-len=2048") as url:
        run_command(program, "measure", url, "--out", directory)
    documents = {path.name: json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))}
    return {
        "file_names": sorted(path.name for path in directory.iterdir()),
        "profile_version": documents["profile.json"]["profile_version"],
        "schemas": {name: infer_schema(document) for name, document in documents.items()},
    }
