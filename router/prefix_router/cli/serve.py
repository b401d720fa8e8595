"""`prefix-router serve`"""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from prefix_router.config.schema import Config


def run_serve(
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="A YAML file, reloaded whenever it is saved."),
    ] = None,
    replica_urls: Annotated[
        list[str] | None,
        typer.Option("--replica", metavar="URL", help="A replica, in place of a file. Repeatable."),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For clients.", show_default="127.0.0.1:8080")
    ] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For operators.", show_default="127.0.0.1:9080")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="prefix, ring, least_load or round_robin.", show_default="prefix"),
    ] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Share state with other routers.")] = None,
    slo_ttft: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="The target time to first token.", show_default="5")
    ] = None,
    slo_tpot: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="The target time per output token.", show_default="0.05"),
    ] = None,
    max_hold: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS", help="The longest wait in the queue; 0 disables it.", show_default="45"
        ),
    ] = None,
    on_max_hold: Annotated[
        str | None,
        typer.Option(metavar="ACTION", help="dispatch, or reject with 429.", show_default="dispatch"),
    ] = None,
    log_requests: Annotated[
        bool, typer.Option("--log-requests", help="Print one JSON line for each request.")
    ] = False,
) -> None:
    """Route requests to the replicas that hold their prefixes."""
    from prefix_router.config.yaml_reader import ConfigError
    from prefix_router.server.listeners import open_admin_listener, open_client_listener
    from prefix_router.server.settings import LiveSettings
    from prefix_router.server.supervisor import Supervisor
    from prefix_router.server.worker import run_worker

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("prefix_router").setLevel(logging.INFO)
    slo = {name: value for name, value in (("ttft", slo_ttft), ("tpot", slo_tpot)) if value is not None}
    options = {
        "replicas": replica_urls,
        "listen": listen,
        "admin_listen": admin_listen,
        "policy": policy,
        "redis": redis,
        "slo": slo or None,
        "max_hold": max_hold,
        "on_max_hold": on_max_hold,
        "log_requests": log_requests or None,
    }
    try:
        config = _build_config(config_path, options)
        settings = LiveSettings(config, config_path)
        listener = open_client_listener(config.listen)
        admin_listener = open_admin_listener(config.admin_listen)
        if config.workers == 1:
            run_worker(settings, listener, admin_listener)
        else:
            Supervisor(
                settings, listener, lambda slot: run_worker(settings, listener, admin_listener, slot)
            ).run()
    except ConfigError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None


def _build_config(path: Path | None, options: dict[str, Any]) -> Config:
    """Loads the file at `path`, or builds a Config from the command-line `options` that are not None."""
    from prefix_router.config.loader import load_config, parse_config
    from prefix_router.config.yaml_reader import ConfigError
    from prefix_router.server.settings import is_valid_redis_url

    options = {name: value for name, value in options.items() if value is not None}
    if path and options:
        raise ConfigError("With --config every setting comes from the file. Move the other options there.")
    if path:
        return load_config(path, is_valid_redis_url)
    if "replicas" not in options:
        raise ConfigError("Give --config FILE, or --replica URL for each replica.")
    options["replicas"] = list(dict.fromkeys(options["replicas"]))
    # JSON is valid YAML, so the options are validated exactly like a file.
    try:
        return parse_config(json.dumps(options).encode(), Path("options"), is_valid_redis_url)
    except ConfigError as error:
        raise ConfigError(f"Bad option: {str(error).partition(': ')[2]}") from None
