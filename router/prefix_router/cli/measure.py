"""`prefix-router measure`: benchmark prefix caching on one real replica and write its engine profile."""

import re
import shlex
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from prefix_router.profiler.measurements import Measurements

MIN_COMPLETION_TIMEOUT_S = 120.0


def run_measure(
    url: Annotated[str, typer.Argument(metavar="URL", help="One idle replica, such as 127.0.0.1:8001.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the plots and the profile.")] = Path(
        "measured"
    ),
    model: Annotated[str | None, typer.Option(show_default="the replica's first")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY", help="The replica's key.")] = None,
    seconds: Annotated[
        int,
        typer.Option(
            min=1, max=86_400, help="About the longest to take. A slow replica gets shorter prompts."
        ),
    ] = 300,
) -> None:
    """Time cold prompts and cache hits on one replica, and write plots and a profile for simulate."""
    import uvloop

    from prefix_router.config.addresses import parse_base_url
    from prefix_router.profiler.client import ProfilerError
    from prefix_router.profiler.output import format_summary, write_output_files

    try:
        url = parse_base_url(url.strip())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="URL") from None
    api_key = (api_key or "").strip()
    if not re.fullmatch(r"[!-~]*", api_key):
        raise typer.BadParameter("must be printable ASCII without spaces", param_hint="--api-key")
    try:
        out.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=out).close()  # Check write access before the experiments run.
        measurements = uvloop.run(_profile_replica(url, api_key, model, seconds))
        typer.echo(format_summary(measurements))
        write_output_files(measurements, out)
    except ProfilerError as error:
        typer.echo(f"Error: {error}.", err=True)
        raise typer.Exit(1) from None
    except OSError as error:
        typer.echo(f"Error: cannot write in {out}: {error.strerror}. Choose another --out.", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"\nPlots: {out / 'report.html'}")
    profile_argument = shlex.quote(str(out / "profile.json"))
    typer.echo(f"To simulate this hardware: prefix-router simulate --profile {profile_argument}")


async def _profile_replica(url: str, api_key: str, model: str | None, budget_s: float) -> Measurements:
    import aiohttp

    from prefix_router.profiler.client import ReplicaClient
    from prefix_router.profiler.experiments import run_experiments

    async with aiohttp.ClientSession() as session:
        client = ReplicaClient(session, url, api_key, max(budget_s, MIN_COMPLETION_TIMEOUT_S))
        return await run_experiments(client, model, budget_s, lambda message: typer.echo(message, err=True))
