"""The `prefix-router` command."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from prefix_router.cli.check import run_check
from prefix_router.cli.demo import run_demo
from prefix_router.cli.measure import run_measure
from prefix_router.cli.replica import run_replica
from prefix_router.cli.serve import run_serve
from prefix_router.cli.simulate import run_simulate
from prefix_router.cli.status import run_status

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"prefix-router {version('prefix-router')}")
        raise typer.Exit


@app.callback()
def configure_output(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A prefix-aware load balancer for vLLM replicas."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack a name's characters.


app.command("check")(run_check)
app.command("demo")(run_demo)
app.command("measure")(run_measure)
app.command("replica")(run_replica)
app.command("serve")(run_serve)
app.command("simulate")(run_simulate)
app.command("status")(run_status)
