"""Formats the body of /status for a terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

type JsonObject = dict[str, Any]

_SOURCE_DESCRIPTIONS = {
    "counters": "by the replicas' counters",
    "replies": "by the replies' usage",
    "estimate": "estimated",
}
_TIER_TITLES = {"gpu": "GPU", "cpu": "CPU", "store": "store"}


def print_status(report: JsonObject) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for line in _format_summary(report):
        console.print(line, soft_wrap=True)
    console.print(_build_replica_table(report["replicas"]))
    if "hit_rate_by_tier" in report:  # An older router reports no tiers.
        console.print(_build_tier_table(report["replicas"]))
    causes = [cause for cause in report["uncached"].values() if cause["tokens"]]
    if causes:
        rows = [
            (cause["title"], f"{cause['tokens']:,}", _format_percent(cause["share"]), cause["remedy"])
            for cause in causes
        ]
        console.print(_build_table(("Uncached", "Tokens", "Share", "Remedy"), rows, text_columns=(0, 3)))
    for group, title in ("models", "Model"), ("tenants", "Tenant"):
        if len(report[group]) > 1:
            rates = [
                (row["name"], f"{row['prompt_tokens']:,}", _format_hit_rate(row)) for row in report[group]
            ]
            console.print(_build_table((title, "Prompt tokens", "Hit rate"), rates, text_columns=(0,)))
    for finding in report["findings"]:
        text = escape_control_characters(f"{finding['message']} {finding['remedy']}")
        console.print(Text.assemble(("Finding: ", "bold yellow"), text), soft_wrap=True)
    if not report["findings"]:
        console.print("No findings.")


def _format_summary(report: JsonObject) -> list[str]:
    worker_count = report["workers"]["configured"]
    fields = [f"Policy {report['policy']}", f"{worker_count} worker{'s' * (worker_count > 1)}"]
    fields += [f"Redis {report['redis']}"] if report["redis"] else []
    lines = [", ".join([*fields, f"{report['in_flight']} in flight", f"{report['held']} held"])]
    lines.append(
        f"Last {report['window_s']:,.0f} s: {report['requests']:,} requests, {report['errors']:,} errors"
    )
    if source := report["hit_rate_source"]:
        predicted = _format_percent(report["predicted_hit_rate"])
        best_possible = _format_percent(report["best_hit_rate"])
        hit_rate = f"{_format_percent(report['hit_rate'])} {_SOURCE_DESCRIPTIONS[source]}"
        lines.append(f"Hit rate {hit_rate}; predicted {predicted}; best possible about {best_possible}")
        if "hit_rate_by_tier" in report and report["hit_rate_by_tier"]["gpu"] < report["hit_rate"]:
            lines.append(f"Hit rate by tier: {_format_tier_rates(report)}")
        saved = report["since_start"]["saved"]
        money = "" if saved["estimated_money"] is None else f" and {saved['estimated_money']:,.2f} in money"
        estimates = f"an estimated {saved['estimated_gpu_s']:,.1f} s of GPU time{money}"
        lines.append(f"Saved since the start: {saved['prefill_tokens']:,} tokens of prefill, {estimates}")
    if report["first_token_s"]["p50"] is not None:
        quantiles = [f"{name} {_format_duration(value)}" for name, value in report["first_token_s"].items()]
        lines.append(f"First token {', '.join(quantiles)}")
    if report.get("slo_attainment") is not None:
        lines.append(f"SLO met by {_format_percent(report['slo_attainment'])} of requests")
    return lines


def _build_replica_table(replicas: list[JsonObject]) -> Table:
    rows = [
        (
            replica["name"],
            _format_state(replica),
            str(replica["in_flight"]),
            f"{replica['requests']:,}",
            f"{replica['errors']:,}",
            _format_hit_rate(replica),
            _format_percent(replica["kv_usage"]),
            _format_duration(replica["mean_first_token_s"]),
        )
        for replica in replicas
    ]
    titles = "Replica", "State", "Now", "Requests", "Errors", "Hit rate", "KV", "First token"
    return _build_table(titles, rows, text_columns=(0, 1))


def _build_tier_table(replicas: list[JsonObject]) -> Table:
    rows = [
        (
            replica["name"],
            *[_format_tier_size(replica["tiers"].get(tier)) for tier in _TIER_TITLES],
            replica["kv_events"],
            _format_tier_rates(replica),
        )
        for replica in replicas
    ]
    titles = "Replica", "GPU tokens", "CPU tokens", "Store", "KV events", "Hit rate by tier"
    return _build_table(titles, rows, text_columns=(0, 3, 4, 5))


def _format_tier_size(size: JsonObject | None) -> str:
    if size is None:
        return "-"
    if size["tokens"] is None:
        return str(size["kind"])
    return f"{'~' if size['kind'] == 'estimated' else ''}{size['tokens']:,}"


def _format_tier_rates(row: JsonObject) -> str:
    rates = row["hit_rate_by_tier"]
    return (
        ", ".join(f"{title} {rates[tier]:.1%}" for tier, title in _TIER_TITLES.items() if rates[tier]) or "-"
    )


def _build_table(titles: tuple[str, ...], rows: list[Any], text_columns: tuple[int, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(titles):
        table.add_column(title, justify="left" if index in text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*[Text(escape_control_characters(cell)) for cell in row])
    return table


def _format_state(replica: JsonObject) -> str:
    if replica["draining"] and replica["state"] == "up":
        return "draining" if replica["in_flight"] else "drained"
    return str(replica["state"])


def _format_hit_rate(row: JsonObject) -> str:
    return ("~" if row["hit_rate_source"] == "estimate" else "") + _format_percent(row["hit_rate"])


def _format_percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1%}"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def escape_control_characters(text: str) -> str:
    """Replaces control characters, since clients and replicas choose names that could be escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)
