"""`prefix-router replica`: serve mock vLLM replicas."""

from typing import TYPE_CHECKING, Annotated

import typer

from prefix_router.simulation.profile import EngineProfile

if TYPE_CHECKING:
    from prefix_router.mock_engine.backend import ReplicaSettings

DEFAULT_PORT = 8001
DEFAULT_PROFILE = EngineProfile()


def run_replica(
    port: Annotated[
        list[int] | None,
        typer.Option(min=0, max=65535, show_default=str(DEFAULT_PORT), help="Repeat it for more replicas."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    model: Annotated[str, typer.Option(help="The model name to serve.")] = "simulated",
    lora: Annotated[list[str] | None, typer.Option(help="An adapter name to serve too. Repeatable.")] = None,
    cache_tokens: Annotated[
        int, typer.Option(min=1, help="The KV cache's size.")
    ] = DEFAULT_PROFILE.cache_tokens,
    cpu_cache_tokens: Annotated[int, typer.Option(min=0, help="The CPU tier's size. 0 for none.")] = 0,
    block_size: Annotated[int, typer.Option(min=1, help="Tokens in a block.")] = DEFAULT_PROFILE.block_tokens,
    max_model_len: Annotated[int, typer.Option(min=2, help="The context length, in tokens.")] = 131_072,
    speed: Annotated[float, typer.Option(min=0.001, help="1 is an estimate of an 8B model on an H100.")] = 1,
    prefix_caching: Annotated[bool, typer.Option(help="Reuse the blocks of earlier prompts.")] = True,
    kv_events: Annotated[bool, typer.Option(help="Publish KV events, on free ports of --host.")] = False,
    max_queued: Annotated[int | None, typer.Option(min=0, help="Answer 503 past this many requests.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this Bearer token under /v1.")] = None,
) -> None:
    """Run a simulated vLLM replica: its API, metrics, scheduler and prefix cache, with no model."""
    import uvloop

    from prefix_router.mock_engine.backend import ReplicaSettings

    if cache_tokens < block_size:
        raise typer.BadParameter(f"must hold at least one block of {block_size}", param_hint="--cache-tokens")
    if 0 < cpu_cache_tokens < block_size:
        message = f"must be 0 or hold at least one block of {block_size}"
        raise typer.BadParameter(message, param_hint="--cpu-cache-tokens")
    profile = EngineProfile(
        speed, cache_tokens, block_size, prefix_caching=prefix_caching, cpu_cache_tokens=cpu_cache_tokens
    )
    settings = ReplicaSettings(
        profile, model, tuple(lora or ()), max_model_len, max_queued, api_key, kv_events
    )
    try:
        uvloop.run(_serve_until_signal(settings, host, port or [DEFAULT_PORT]))
    except OSError as error:
        typer.echo(f"Cannot listen on {host}: {error.strerror}. Choose another --port or --host.", err=True)
        raise typer.Exit(1) from error


async def _serve_until_signal(settings: ReplicaSettings, host: str, ports: list[int]) -> None:
    import asyncio
    import signal
    from contextlib import AsyncExitStack

    from prefix_router.mock_engine.server import serve_replica

    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    async with AsyncExitStack() as stack:
        for port in ports:
            bound_port = await stack.enter_async_context(serve_replica(settings, host, port))
            typer.echo(
                f"Simulated replica of '{settings.model}' on http://{host}:{bound_port} (no model runs)"
            )
        await stop_event.wait()
