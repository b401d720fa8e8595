"""`prefix-router status`"""

import json
import time
from typing import Annotated, Any

import typer

POLL_INTERVAL_S = 0.25
FETCH_TIMEOUT_S = 10.0

type JsonObject = dict[str, Any]


def run_status(
    admin: Annotated[str, typer.Option(metavar="URL", help="The router's admin port.")] = "127.0.0.1:9080",
    wait_drained: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Return once this replica is draining and has no request left."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Stop waiting, with exit status 1.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /status as it is.")] = False,
) -> None:
    """Show the fleet, its hit rate, why tokens missed, and what to fix."""
    from prefix_router.cli.terminal import print_status
    from prefix_router.config.addresses import parse_base_url

    try:
        url = parse_base_url(f"127.0.0.1:{admin}" if admin.isdigit() else admin).removesuffix("/status")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--admin") from None
    if wait_drained is not None:
        _wait_until_drained(url, wait_drained, timeout)
    elif as_json:
        typer.echo(json.dumps(_fetch_status(url), indent=2))
    else:
        print_status(_fetch_status(url))


def _fetch_status(url: str) -> JsonObject:
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener

    try:
        with build_opener(ProxyHandler({})).open(f"{url}/status", timeout=FETCH_TIMEOUT_S) as response:
            report = json.load(response)
        if isinstance(report, dict) and {"hit_rate", "replicas", "findings"} <= report.keys():
            return report
        reason = "something else answers there"
    except (OSError, HTTPException, ValueError) as error:
        reason = str(getattr(error, "reason", error))
    raise _report_error(f"No router's admin port at {url}: {reason}. Give its `admin_listen` with --admin.")


def _wait_until_drained(url: str, name: str, timeout_s: float | None) -> None:
    started_at, last_reason = time.monotonic(), None
    while reason := _get_wait_reason(_fetch_status(url), name):
        if timeout_s is not None and time.monotonic() - started_at >= timeout_s:
            raise _report_error(f"{name} is not drained after {timeout_s:g} s: {reason}.")
        if reason != last_reason:
            typer.echo(f"Waiting for {name}: {reason}.")
        last_reason = reason
        time.sleep(POLL_INTERVAL_S)
    typer.echo(f"{name} is drained.")


def _get_wait_reason(report: JsonObject, name: str) -> str | None:
    """Returns why `name` is not yet drained, or None if it is.

    `name` is a replica, a server with data-parallel ranks, or a config entry that DNS expands.
    """
    replicas = [
        replica
        for replica in report["replicas"]
        if name in (replica["name"], replica["listed_as"], replica["name"].rpartition(".rank")[0])
    ]
    if not replicas and name not in report["removed"]:
        names = ", ".join(dict.fromkeys(replica["listed_as"] for replica in report["replicas"]))
        raise _report_error(f"No replica is named {name}. The router has: {names}.")
    if not all(replica["draining"] for replica in replicas):
        return "it still takes requests. Set `drain: true` on it"
    if in_flight := sum(replica["in_flight"] for replica in replicas):
        return f"{in_flight} in flight"
    workers = report["workers"]
    return "a worker does not answer" if workers["answering"] != workers["configured"] else None


def _report_error(message: str) -> typer.Exit:
    typer.echo(message, err=True)
    return typer.Exit(1)
