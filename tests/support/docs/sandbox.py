"""A sandbox for the commands in the docs: a copy of the example files, with replicas, Redis and a router.

The ports in the docs are mapped to the sandbox's ports. A command that names any other address is never run.
"""

import json
import os
import re
import shutil
import sys
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme
import yaml

from loadtests.support.processes import (
    ROUTER_COMMAND,
    find_free_port,
    is_port_open,
    run_process,
    run_simulated_replicas,
)
from loadtests.support.servers import run_redis, run_router
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support import ROOT
from tests.support.sdks import SdkClient

SERVER_COMMANDS = ("serve", "demo", "replica")
ADDRESS_PATTERN = re.compile(
    r"(?<=://)[^/\s'\"]+"
    r"|(?:[\w.-]+|\[[\da-f:]+\]):\d{4,5}\b"
    r"|(?:(?<=--replica[ =])|(?<=--redis[ =])|(?<=--admin[ =])|(?<=measure ))[\w.$-]+(?!\S)"
)
LOOPBACK_PATTERN = re.compile(r"(?:127\.0\.0\.1|localhost|0\.0\.0\.0):(\d+)")


@dataclass(frozen=True)
class DocsSandbox:
    directory: Path
    ports: dict[str, int]  # Maps each port in the docs to the sandbox's port.

    def is_local(self, text):
        """Return whether every address in `text` belongs to the sandbox."""
        matches = [LOOPBACK_PATTERN.fullmatch(address) for address in ADDRESS_PATTERN.findall(text)]
        if not matches and re.search(r"\b(curl|import) ", text):  # An SDK defaults to its vendor's API.
            return False
        return all(match and match[1] in self.ports for match in matches)

    def map_ports(self, text):
        return LOOPBACK_PATTERN.sub(lambda match: f"127.0.0.1:{self.ports[match[1]]}", text)

    def build_environment(self, text):
        """Define each variable that `text` reads, and make curl fail on an error status."""
        names = re.findall(r"\$\{?([A-Z_]+)", text)
        placeholders = {
            name: f"{name.lower()}-{'0' * 32}" for name in names if name not in ("HOME", "PWD", "PATH")
        }
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return placeholders | {"PATH": path, "CURL_HOME": str(self.directory)}

    def run_shell(self, script):
        # Without --admin, `status` would connect to any process on the default admin port.
        status = f"prefix-router status --admin 127.0.0.1:{self.ports['9080']}"
        script = self.map_ports(script).replace("prefix-router status", status)
        self._run_to_completion(["bash", "-e", "-c", script], script)

    def run_python(self, source):
        self._run_to_completion([sys.executable, "-c", self.map_ports(source)], source)

    def start_and_stop_server(self, name, arguments):
        """Start and stop a server command on free ports, overriding the ports in its arguments or config."""
        port, arguments = find_free_port(), [self.map_ports(argument) for argument in arguments]
        listen = {"listen": f"127.0.0.1:{port}", "admin_listen": f"127.0.0.1:{find_free_port()}"}
        text = " ".join(arguments)
        if "--config" in arguments:
            file = self.directory / arguments.pop(arguments.index("--config") + 1)
            config_copy = file.with_suffix(".copy.yaml")
            config_copy.write_text(text := yaml.safe_dump(yaml.safe_load(file.read_text()) | listen))
            arguments.insert(arguments.index("--config") + 1, config_copy)
        elif name == "serve":
            arguments += ["--listen", listen["listen"], "--admin-listen", listen["admin_listen"]]
        else:
            previous = ["", *arguments]
            arguments = [
                "0" if previous[index] == "--port" else argument for index, argument in enumerate(arguments)
            ]
            arguments += [
                "--port",
                port,
                *(["--admin-port", 0] if name == "demo" else ["--host", "127.0.0.1"]),
            ]
        command, env = [*ROUTER_COMMAND, name, *arguments], self.build_environment(text)
        with run_process(command, is_ready=lambda: is_port_open(port), env=env, cwd=self.directory):
            pass

    def _run_to_completion(self, command, text):
        with run_process(command, env=self.build_environment(text), cwd=self.directory) as process:
            assert process.wait(120) == 0, f"{text}\n{process.read_output()}"


@contextmanager
def run_docs_sandbox(directory):
    with ExitStack() as stack:
        replicas = stack.enter_context(run_simulated_replicas(4, "--speed=20"))
        redis = stack.enter_context(run_redis(directory))
        named_urls = zip("abcd", replicas.urls, strict=True)
        replica_entries = [{"name": name, "url": url, "drain": name == "b"} for name, url in named_urls]
        router = stack.enter_context(
            run_router({"replicas": replica_entries, "record": "traffic"}, directory)
        )
        ports = {"8080": router.port, "9080": int(router.admin_url.rpartition(":")[2]), "6379": redis.port}
        sandbox = DocsSandbox(
            directory, ports | {str(8001 + index): port for index, port in enumerate(replicas.ports)}
        )
        _write_example_files(sandbox)
        _record_traffic(router, directory / "traffic")
        shutil.copy(router.config_path, directory / "router.yaml")
        yield sandbox


def _write_example_files(sandbox):
    directory = sandbox.directory
    for name in "config", "measured":
        (directory / name).mkdir()
    (directory / "config/router.yaml").write_text(
        sandbox.map_ports((ROOT / "config/router.yaml").read_text())
    )
    (directory / ".venv").symlink_to(sys.prefix)
    (directory / ".curlrc").write_text('fail\nnoproxy = "*"\n')
    trace = [
        {
            "timestamp": 500 * index,
            "input_length": 1000,
            "output_length": 20,
            "hash_ids": [index % 4, 4 + index],
        }
        for index in range(40)
    ]
    (directory / "traffic.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in trace))
    engine = {"min_step_s": 0.007, "token_s": 2e-5, "prefill_pair_s": 1e-9, "decode_context_s": 5e-8}
    profile = {"profile_version": 1, "model": "simulated", "measured_at": "never", "engine": engine}
    (directory / "measured/profile.json").write_text(json.dumps(profile))
    certificate = trustme.CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")


def _record_traffic(router, directory):
    user_count, questions = 8, ["Why?", "How?", "When?"]
    with closing(SdkClient(router.url, "simulated")) as client:
        for user_index in range(user_count):
            client.send_conversation("chat", generate_prose(str(user_index), 4000), questions, stream=True)

    def count_recorded_requests():
        return sum(file.read_text().count('"request"') for file in directory.glob("*.jsonl"))

    router.process.wait_until(
        lambda: count_recorded_requests() == user_count * len(questions), "the recording"
    )
