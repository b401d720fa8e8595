"""`prefix-router simulate`: replay traffic against other policies and fleet sizes."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from prefix_router.simulation.sweep import Sweep


MAX_LOAD = 100_000
MAX_CPU_CACHE_GIB = 100_000
MAX_DURATION_S = 86_400
MIN_SLO_S = 0.0001
TRACE_WORKLOAD_NAME = "trace"  # The workload name when a trace is given without --workload.
LIST_HELP = "Separate several with commas, or repeat the option."


def run_simulate(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[WORKLOAD|TRACE|RECORDING]", help="Short for --workload or --trace."),
    ] = None,
    workload: Annotated[
        str | None,
        typer.Option(
            help="chat (the default) or documents; or with --trace, conversation, agent or rollout."
        ),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(
            help="A trace in Mooncake's format, plain or gzipped, or a recording directory from serve."
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="prefix, ring, least_load, round_robin, or another router's rule: sglang-router, smg, "
            f"vllm-router, lmetric, dynamo. {LIST_HELP}",
            show_default="prefix,sglang-router,round_robin, or as recorded",
        ),
    ] = None,
    replicas: Annotated[
        list[str] | None, typer.Option(help=f"Fleet sizes. {LIST_HELP}", show_default="8, or as recorded")
    ] = None,
    cache_tokens: Annotated[
        list[str] | None,
        typer.Option(help=f"Of each replica. {LIST_HELP}", show_default="420000, or as recorded or measured"),
    ] = None,
    cpu_cache_tokens: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Of each replica's CPU tier; 0 for none. {LIST_HELP}",
            show_default="0, or as recorded or measured",
        ),
    ] = None,
    cpu_cache_gb: Annotated[
        list[str] | None,
        typer.Option(help=f"The same in GiB of host memory, as vLLM's --kv-offloading-size. {LIST_HELP}"),
    ] = None,
    load: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A speed-up for a timed trace, requests a second for documents, else users. {LIST_HELP}",
        ),
    ] = None,
    capacity: Annotated[
        bool,
        typer.Option(
            "--capacity",
            help="Find the highest request rate at which 95% meet the SLO, "
            "and the fewest replicas for each --load.",
        ),
    ] = False,
    slo_ttft: Annotated[
        float | None, typer.Option(help="Seconds to the first token.", show_default="5")
    ] = None,
    slo_tpot: Annotated[
        float | None, typer.Option(help="Seconds for each later token.", show_default="0.05")
    ] = None,
    deadline: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Find the fewest replicas that give 99% of first tokens this soon."
        ),
    ] = None,
    duration: Annotated[
        float | None, typer.Option(help="Seconds of traffic.", show_default="600, or all of a timed trace")
    ] = None,
    max_hold: Annotated[
        float | None,
        typer.Option(help="Seconds; 0 never holds a request.", show_default="45, or as recorded"),
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="The engine profile that measure wrote.", show_default="8B on an H100")
    ] = None,
    speed: Annotated[float, typer.Option(help="Makes each engine this many times faster.")] = 1.0,
    seed: int = 0,
    json: Annotated[
        Path | None, typer.Option(help="Write JSON here, or with -, in place of the table.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write a report with charts here.")] = None,
) -> None:
    """Replay traffic against other policies and fleet sizes, on modelled engines."""
    from prefix_router.scheduling.slo import DEFAULT_SLO, Slo
    from prefix_router.simulation.experiment import MAX_REPLICAS, Experiment
    from prefix_router.simulation.profile_file import GIB, MAX_CPU_CACHE_TOKENS, ProfileError
    from prefix_router.simulation.runner import ALL_POLICIES
    from prefix_router.simulation.scenario import load_scenario
    from prefix_router.simulation.sweep import Sweep
    from prefix_router.simulation.traces import TraceError
    from prefix_router.simulation.workload import WorkloadError
    from prefix_router.simulation.workloads import build_workload, get_default_load

    workload, trace = _resolve_traffic_source(source, workload, trace)
    policies = _parse_list("--policy", policy, str)
    if unknown_policies := [name for name in policies if name not in ALL_POLICIES]:
        raise typer.BadParameter(
            f"{unknown_policies[0]!r} is not one of {', '.join(ALL_POLICIES)}", param_hint="--policy"
        )
    replica_counts, loads = _parse_list("--replicas", replicas, int), _parse_list("--load", load, float)
    cache_sizes = _parse_list("--cache-tokens", cache_tokens, int)
    cpu_cache_sizes = _parse_list("--cpu-cache-tokens", cpu_cache_tokens, int)
    cpu_cache_sizes_gib = _parse_list("--cpu-cache-gb", cpu_cache_gb, float)
    _check_range("--replicas", replica_counts, 1, MAX_REPLICAS)
    _check_range("--cache-tokens", cache_sizes, 1024, 100_000_000)
    _check_range("--cpu-cache-tokens", cpu_cache_sizes, 0, MAX_CPU_CACHE_TOKENS)
    _check_range("--cpu-cache-gb", cpu_cache_sizes_gib, 0, MAX_CPU_CACHE_GIB)
    _check_range("--load", loads, 0.001, MAX_LOAD)
    _check_range("--deadline", [deadline], 0.001, MAX_DURATION_S)
    _check_range("--slo-ttft", [slo_ttft], MIN_SLO_S, MAX_DURATION_S)
    _check_range("--slo-tpot", [slo_tpot], MIN_SLO_S, MAX_DURATION_S)
    _check_range("--duration", [duration], 1, MAX_DURATION_S)
    _check_range("--max-hold", [max_hold], 0, MAX_DURATION_S)
    _check_range("--speed", [speed], 0.001, 1000)
    if deadline and len(replica_counts) > 1:
        raise typer.BadParameter("--deadline finds the size; give one to start from", param_hint="--replicas")
    if deadline and capacity:
        raise typer.BadParameter("--capacity takes --slo-ttft, not --deadline", param_hint="--deadline")
    slo = Slo(slo_ttft or DEFAULT_SLO.ttft_s, slo_tpot or DEFAULT_SLO.tpot_s)
    _check_output_paths([json, html], [trace, profile])
    try:
        scenario = load_scenario(trace, profile)
        engine_profile, notes = replace(scenario.profile, speed=speed), list(scenario.notes)
        max_hold = scenario.max_hold_s if max_hold is None else max_hold
        kv_bytes_per_token = engine_profile.kv_bytes_per_token
        cpu_cache_sizes += [int(size_gib * GIB / kv_bytes_per_token) for size_gib in cpu_cache_sizes_gib]
        configs = scenario.build_run_configs(
            policies,
            replica_counts,
            cache_sizes,
            sorted(set(cpu_cache_sizes)),
            is_sizing_fleet=bool(deadline or capacity),
        )
        create_workload = partial(
            build_workload, workload, trace=scenario.trace, duration_s=duration, seed=seed
        )
        has_given_loads = bool(loads)
        loads = sorted(loads) or [get_default_load(workload, scenario.trace, engine_profile)]
        with _display_progress(None if deadline or capacity else len(loads) * len(configs)) as on_progress:
            experiment = Experiment(engine_profile, max_hold, seed, slo, on_progress)
            for config in configs if capacity else ():
                experiment.measure_capacity(create_workload, loads[0], config)
            for traffic in map(create_workload, loads):
                for config in configs:
                    if deadline:
                        notes.append(experiment.find_min_fleet_for_deadline(traffic, config, deadline))
                    elif not capacity:
                        experiment.run_config(traffic, config)
                    elif has_given_loads and config.replica_count == configs[0].replica_count:
                        notes.append(experiment.find_min_fleet_for_slo(traffic, config))
        workload_name = (
            scenario.trace.name if scenario.trace and workload == TRACE_WORKLOAD_NAME else workload
        )
        engine_description = f"Modelled engines: {scenario.engine_description}."
        sweep = Sweep(
            workload_name,
            traffic.load_unit,
            seed,
            max_hold,
            speed,
            engine_description,
            notes,
            experiment.results,
            kv_bytes_per_token,
            engine_profile.load_token_s,
            slo,
            experiment.capacities,
        )
        _write_results(sweep, json, html)
    except (TraceError, WorkloadError, ProfileError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@contextmanager
def _display_progress(run_count: int | None) -> Iterator[Callable[[str, float], None]]:
    """Yields a callback that prints a line per run and, on a terminal, updates a progress bar."""
    from rich.console import Console
    from rich.progress import Progress

    console, run_numbers = Console(stderr=True, markup=False, highlight=False, soft_wrap=True), count(1)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task("Simulating", total=1)

        def on_progress(run_name: str, fraction: float) -> None:
            if not fraction:
                console.print(f"[{next(run_numbers)}/{run_count or '?'}] {run_name}")
                progress.reset(task_id)
            progress.update(task_id, completed=fraction)

        yield on_progress


def _resolve_traffic_source(
    source: str | None, workload: str | None, trace: Path | None
) -> tuple[str, Path | None]:
    from prefix_router.simulation.workloads import SYNTHETIC_WORKLOAD_NAMES, WORKLOAD_NAMES

    choices = ", ".join(WORKLOAD_NAMES)
    if source in WORKLOAD_NAMES and not workload:
        workload = source
    elif source and not trace:
        if not Path(source).exists():
            raise typer.BadParameter(f"{source!r} is neither a file nor one of {choices}")
        trace = Path(source)
    elif source:
        raise typer.BadParameter("give one workload and one trace at most")
    if workload and workload not in WORKLOAD_NAMES:
        raise typer.BadParameter(f"{workload!r} is not one of {choices}", param_hint="--workload")
    if trace and workload in SYNTHETIC_WORKLOAD_NAMES:
        raise typer.BadParameter(f"the {workload} workload is generated, and takes no trace")
    return workload or (TRACE_WORKLOAD_NAME if trace else "chat"), trace


def _parse_list[T](option: str, values: list[str] | None, parse: Callable[[str], T]) -> list[T]:
    try:
        return list(dict.fromkeys(parse(item.strip()) for value in values or () for item in value.split(",")))
    except ValueError:
        raise typer.BadParameter(
            f"{','.join(values or ())!r} is not a list such as 4,8", param_hint=option
        ) from None


def _check_range(option: str, values: Iterable[float | None], minimum: float, maximum: float) -> None:
    for value in values:
        if value is not None and not minimum <= value <= maximum:
            raise typer.BadParameter(f"{value} is not between {minimum:,} and {maximum:,}", param_hint=option)


def _check_output_paths(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    used_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir() or path.resolve() in used_paths:
            raise typer.BadParameter(f"cannot write {path}: name a new file in an existing directory")
        used_paths.add(path.resolve())


def _write_results(sweep: Sweep, json_path: Path | None, html_path: Path | None) -> None:
    import msgspec

    json_text = msgspec.json.format(msgspec.json.encode(sweep)).decode() + "\n"
    is_json_on_stdout = json_path == Path("-")
    sys.stdout.write(json_text if is_json_on_stdout else sweep.format_text())
    if json_path and not is_json_on_stdout:
        json_path.write_text(json_text, encoding="utf-8")
    if html_path:
        from prefix_router.simulation.report import render_report  # Imports pygal.

        html_path.write_text(render_report(sweep), encoding="utf-8")
    if any(not result.score.request_count for result in sweep.results):
        print(
            "No request came after the warm-up, the first fifth of a run. Use more traffic.", file=sys.stderr
        )
