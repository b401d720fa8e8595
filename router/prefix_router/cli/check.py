"""`prefix-router check`"""

from pathlib import Path
from typing import Annotated

import typer

_STATUS_COLORS = {"ok": "green", "warn": "yellow", "FAIL": "red", "note": "cyan"}


def run_check(
    config_path: Annotated[Path, typer.Option("--config", metavar="FILE", help="The YAML file to check.")],
) -> None:
    """Validate the file, probe each replica and Redis, and report what to fix."""
    import asyncio

    from prefix_router.cli.diagnostics.config_checks import check_config
    from prefix_router.cli.diagnostics.runner import run_network_checks
    from prefix_router.config.loader import load_config
    from prefix_router.config.yaml_reader import ConfigError
    from prefix_router.server.settings import LiveSettings, is_valid_redis_url

    try:
        config = load_config(config_path, is_valid_redis_url)
        LiveSettings(config, None)  # Validates the TLS files.
    except ConfigError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    results = [check_config(config, config_path), *asyncio.run(run_network_checks(config))]
    for result in results:
        status = "FAIL" if result.errors else "warn" if result.warnings else "ok"
        _print_line(status, ": ".join(filter(None, [result.subject, "; ".join(result.details)])))
        for message in result.errors + result.warnings:
            _print_line("", message)
        for message in result.notes:
            _print_line("note", message)
    if any(result.errors for result in results):
        raise typer.Exit(1)


def _print_line(status: str, text: str) -> None:
    from prefix_router.cli.terminal import escape_control_characters

    typer.echo(
        f"{typer.style(status.ljust(4), fg=_STATUS_COLORS.get(status))}  {escape_control_characters(text)}"
    )
