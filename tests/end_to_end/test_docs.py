"""Tests every code sample, command and link in README.md and docs/. New ones are collected automatically.

A command runs unless its program is in CHECK_ONLY_PROGRAMS, it names another host, or its block follows
`<!-- not run: the reason -->`. Its options are always checked.
"""

import json
import re
import shlex

import kubernetes_validate
import pytest
import yaml

from prefix_router.config.loader import parse_config
from tests.support.docs import command_checks, pages
from tests.support.docs.sandbox import SERVER_COMMANDS, run_docs_sandbox

UNCHECKED_LANGUAGES = {"text", "http", "promql", "jsonl", "mermaid", "math"}
RUNNABLE_PROGRAMS = {
    "prefix-router",
    "curl",
    "cat",
    "echo",
    "export",
    "grep",
    "head",
    "tail",
    "openssl",
    "printf",
}
# These take minutes, or need a GPU, Docker, a cluster, the network or a process that the reader started.
CHECK_ONLY_PROGRAMS = {"python", "python3", "pytest", "locust", "replicas/start.py", "vllm", "litellm"}
CHECK_ONLY_PROGRAMS |= {
    "make",
    "pip",
    "git",
    "cd",
    "source",
    ".",
    "docker",
    "kubectl",
    "kill",
    "llama-server",
}

SAMPLES = [sample for page in pages.PAGES for sample in pages.extract_samples(page)]
parametrize_pages = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


def parametrize_samples(*languages):
    samples = [sample for sample in SAMPLES if sample.language in languages]
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.location)


@pytest.fixture(scope="module")
def docs_sandbox(tmp_path_factory):
    with run_docs_sandbox(tmp_path_factory.mktemp("docs_sandbox")) as docs_sandbox:
        yield docs_sandbox


def test_every_code_block_has_a_known_language():
    assert [
        sample.location
        for sample in SAMPLES
        if sample.language not in {"sh", "yaml", "json", "python", *UNCHECKED_LANGUAGES}
    ] == []


@parametrize_samples("sh")
def test_shell_samples_are_valid_and_succeed(sample, docs_sandbox, monkeypatch):
    monkeypatch.chdir(docs_sandbox.directory)
    exports = []
    for line in pages.split_logical_lines(sample.text):
        commands = list(pages.split_simple_commands(line))
        programs = {argv[0] for argv in commands}
        for argv in commands:
            command_checks.check_command(argv)
            command_checks.check_option_values(argv)
        if not sample.is_runnable or programs & CHECK_ONLY_PROGRAMS or not docs_sandbox.is_local(line):
            continue
        assert programs <= RUNNABLE_PROGRAMS, "add the program to RUNNABLE_PROGRAMS or CHECK_ONLY_PROGRAMS"
        match commands:
            case [["prefix-router", name, *arguments]] if name in SERVER_COMMANDS:
                docs_sandbox.start_and_stop_server(name, arguments)
            case _:
                docs_sandbox.run_shell("\n".join([*exports, line]))
        if programs <= {"export"}:
            exports.append(line)


@parametrize_samples("yaml", "json", "python")
def test_yaml_json_and_python_samples_are_valid(sample, docs_sandbox, monkeypatch):
    if sample.language == "json":
        json.loads(sample.text)
    elif sample.language == "python":
        compile(sample.text, sample.location, "exec")
        if sample.is_runnable and docs_sandbox.is_local(sample.text):
            docs_sandbox.run_python(sample.text)
    elif "apiVersion" in (document := yaml.safe_load(sample.text)):
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    elif not document.keys() & {"services", "scrape_configs", "model_list"}:
        for name, value in docs_sandbox.build_environment(sample.text).items():
            monkeypatch.setenv(name, value)
        config_text = sample.text + ("" if "replicas" in document else "replicas: [127.0.0.1:8001]\n")
        parse_config(config_text.encode(), docs_sandbox.directory / sample.location)


@parametrize_pages
def test_inline_commands_are_valid(page):
    for code in pages.extract_inline_code(page):
        if re.match(rf"({'|'.join(command_checks.ROUTER_CLI.commands)}) --", code):
            code = f"prefix-router {code}"
        if re.match(r"(\.venv/bin/)?(prefix-router|python -m|pytest|locust|make|docker|kubectl) ", code):
            program, *arguments = shlex.split(code)
            command_checks.check_command([program.removeprefix(".venv/bin/"), *arguments])


@parametrize_pages
def test_links_and_anchors_resolve(page):
    for link in pages.extract_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in pages.extract_anchors(target), link


@pytest.mark.parametrize(
    "line",
    [
        "prefix-router serve --replicas 127.0.0.1:8001",
        "prefix-router route",
        "python -m loadtests.compare_policies --senario conversations",
        "docker compose --profile cpu up",
        "kubectl apply -f config/k8s",
        "pip install '.[plots]'",
    ],
)
def test_invalid_command_is_rejected(line):
    with pytest.raises(AssertionError):
        command_checks.check_command(shlex.split(line))


@pytest.mark.parametrize(
    "address", ["gpu-1", "http://gpu-1", "gpu-1:8000", "127.0.0.1:5432", "http://localhost/v1"]
)
def test_command_with_an_address_outside_the_sandbox_is_not_local(docs_sandbox, address):
    assert docs_sandbox.is_local("curl http://127.0.0.1:8080/ready")
    assert not docs_sandbox.is_local(f"curl {address}")
    assert not docs_sandbox.is_local("import openai; openai.OpenAI().models.list()")
    assert not docs_sandbox.is_local(f"prefix-router serve --replica {address}")
