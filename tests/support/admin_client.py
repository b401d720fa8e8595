"""Helpers that send prompts to a running router and read its admin port."""

import subprocess

from loadtests.support.processes import ROUTER_COMMAND, TIMEOUT_S
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.http_client import get, post

MARKUP_NAME = '<img src=x onerror="alert(1)"> [red]\\ é'


def post_system_prompt(router, system, question="Why?", headers=None, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": 2, **fields}
    return post(f"{router.url}/v1/chat/completions", body, headers)


def build_timestamped_prompt(index):
    return f"Current date and time: 2031-03-09 14:{index % 60:02}:07. {generate_prose('rules', 6000)}"


def get_status(router):
    return get(f"{router.admin_url}/status").json()


def wait_for_status(router, condition):
    return router.process.wait_until(lambda: condition(status := get_status(router)) and status, "the status")


def get_finding_kinds(status):
    return [finding["kind"] for finding in status["findings"]]


def build_status_command(router, *options):
    return [*ROUTER_COMMAND, "status", "--admin", router.admin_url, *options]


def run_status(router, *options):
    return subprocess.run(
        build_status_command(router, *options), capture_output=True, text=True, timeout=TIMEOUT_S
    )
