"""Validates a command without running it: its options against its parser, and the paths that it names."""

import os
import re
import subprocess
import sys
import tomllib
from functools import cache

import typer.main
import yaml

from loadtests.support.processes import TIMEOUT_S
from prefix_router.cli.main import app
from tests.support import ROOT

ROUTER_CLI = typer.main.get_command(app)


def check_command(argv):
    program, *arguments = argv
    match argv:
        case ["prefix-router", "--help" | "--version"] | ["prefix-router"]:
            pass
        case ["prefix-router", name, *rest]:
            assert name in ROUTER_CLI.commands, f"prefix-router has no command {name}"
            known = {
                option
                for parameter in ROUTER_CLI.commands[name].params
                for option in (*parameter.opts, *parameter.secondary_opts)
            }
            assert _parse_option_names(rest) <= {*known, "--help"}
        case ["python" | "python3", "-m", module, *rest] if module.startswith("loadtests."):
            _check_against_help(("-m", module), rest)
        case ["python" | "python3", "-m", *rest]:
            check_command(rest)
        case ["pytest", *rest]:
            _check_against_help(("-m", "pytest", "tests"), rest)
        case ["locust", *rest]:
            _check_against_help(("-m", "locust", "-f", "loadtests/locustfile.py"), rest)
        case ["replicas/start.py", *rest]:  # Unknown options are forwarded to vLLM.
            subprocess.run([sys.executable, program, *rest, "--help"], cwd=ROOT, check=True)
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)
        case ["pip", "install", *rest]:
            _check_extras(" ".join(rest))
        case ["docker", "compose", *rest]:
            _check_compose(" ".join(rest))
        case ["kubectl", *rest]:
            manifests = "".join(file.read_text() for file in ROOT.glob("config/kubernetes/*"))
            for name in re.findall(r"(?:deployment|service|configmap)/([\w-]+)", " ".join(rest)):
                assert f"metadata:\n  name: {name}\n" in manifests
    for argument in arguments:
        if re.match(r"(config|loadtests|replicas|tests)/", argument):
            assert list(ROOT.glob(argument.partition("::")[0].rstrip("/"))), f"{argument} does not exist"


def check_option_values(argv):
    """Parse the option values of a prefix-router command, which must have no placeholders."""
    if argv[0] == "prefix-router" and argv[1] in ROUTER_CLI.commands and "--help" not in argv:
        ROUTER_CLI.commands[argv[1]].make_context(argv[1], argv[2:])


def _parse_option_names(arguments):
    own_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return {argument.partition("=")[0] for argument in own_arguments if re.match(r"--?[a-zA-Z]", argument)}


def _check_against_help(program, arguments):
    assert _parse_option_names(arguments) <= _read_help_options(program)


@cache
def _read_help_options(program):
    command = [sys.executable, *program, "--help"]
    env = {"COLUMNS": "400", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    help_text = subprocess.check_output(command, cwd=ROOT, env=env, text=True, timeout=TIMEOUT_S)
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", help_text))


def _check_extras(text):
    known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extras in re.findall(r"\.\[(.*?)\]", text):
        assert set(extras.split(",")) <= known.keys()


def _check_compose(text):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    profiles = {profile for service in services.values() for profile in service.get("profiles", ())}
    assert set(re.findall(r"--profile[ =](\S+)", text)) <= profiles
    assert set(re.findall(r"--scale[ =]([^=]+)=", text)) <= services.keys()
