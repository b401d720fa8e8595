"""`prefix-router demo`: compare round robin with prefix routing on mock replicas."""

from typing import Annotated

import typer


def run_demo(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For clients. Another is used if it is busy.")
    ] = 8080,
    admin_port: Annotated[int, typer.Option(min=0, max=65535, help="For the live page, likewise.")] = 9080,
) -> None:
    """Show round robin beside prefix routing on simulated replicas, then keep serving."""
    from functools import partial

    import uvloop

    from prefix_router.demo.deployment import DemoError
    from prefix_router.demo.runner import run_demo
    from prefix_router.mock_engine.backend import ReplicaSettings
    from prefix_router.mock_engine.server import serve_replica

    try:
        uvloop.run(run_demo(partial(serve_replica, ReplicaSettings()), port, admin_port))
    except DemoError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
