import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from prefix_router.cli.main import app


def run_simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)], env={"COLUMNS": "200"})


def test_table_json_and_html_report_have_the_same_values(tmp_path):
    options = ["chat", "--policy=prefix,smg", "--replicas=1,2", "--load=5", "--load=9", "--duration=60"]
    result = run_simulate(*options, "--json", tmp_path / "out.json", "--html", tmp_path / "out.html")
    assert result.exit_code == 0, result.output
    assert "[8/8]" in result.stderr and "Modelled" in result.stdout
    sweep, page = json.loads((tmp_path / "out.json").read_text()), (tmp_path / "out.html").read_text()
    assert len({(run["policy"], run["replicas"], run["load"]) for run in sweep["outcomes"]}) == 8
    for outcome in sweep["outcomes"]:
        goodput = f"{outcome['score']['goodput']:.2f}"
        assert goodput in result.stdout and f"<td>{goodput}</td>" in page
    assert page.count("<svg") == 8 and "http" not in page and "<script" not in page
    assert json.loads(run_simulate(*options, "--json", "-").stdout) == sweep
    assert (
        json.loads(run_simulate(*options, "--json", "-", "--seed", 1).stdout)["outcomes"] != sweep["outcomes"]
    )


def test_a_larger_cache_raises_the_hit_rate_and_a_single_load_renders_bar_charts(tmp_path):
    options = ["chat", "--policy=prefix", "--replicas=1", "--load=20", "--duration=100", "--json=-"]
    result = run_simulate(*options, "--cache-tokens=20000,200000", "--html", tmp_path / "out.html")
    small, large = (outcome["score"]["hit_rate"] for outcome in json.loads(result.stdout)["outcomes"])
    assert small + 0.1 < large
    assert (tmp_path / "out.html").read_text().count('class="rect ') == 4 * 2 + 1  # Plus the upper bound.


def test_a_cpu_tier_raises_the_hit_rate_and_both_reports_compare_it_with_none(tmp_path):
    options = ["chat", "--policy=prefix", "--replicas=1", "--cache-tokens=30000", "--duration=100"]
    outputs = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]

    result = run_simulate(*options, "--load=5,20", "--cpu-cache-gb=0,25", *outputs)

    *_, without_tier, with_tier = json.loads((tmp_path / "out.json").read_text())["outcomes"]
    assert (without_tier["cpu_cache_tokens"], with_tier["cpu_cache_tokens"]) == (0, 204_800)
    before, after = without_tier["score"]["hit_rate"], with_tier["score"]["hit_rate"]
    assert before + 0.1 < after
    page = (tmp_path / "out.html").read_text()
    for report in result.stdout, page:
        assert report.count("CPU tier of 25 GiB against none") == 1
        assert f"hit rate {before:.1%} to {after:.1%}" in report
    assert "<td>25 GiB</td>" in page and "prefix, 25 GiB" in page and "prefix, no tier" in page


def test_cpu_cache_gb_uses_the_kv_size_of_the_profile_and_merges_with_cpu_cache_tokens(tmp_path):
    engine = dict.fromkeys(["min_step_s", "token_s", "prefill_pair_s", "decode_context_s"], 1e-5)
    profile = {"profile_version": 1, "model": "m", "measured_at": "", "engine": engine}
    engine["kv_bytes_per_token"] = 1024
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    options = ["--policy=ring", "--load=1", "--duration=1", "--profile", tmp_path, "--json=-"]

    result = run_simulate(*options, "--cpu-cache-gb=1,0.5", "--cpu-cache-tokens=0,524288")

    assert [run["cpu_cache_tokens"] for run in json.loads(result.stdout)["outcomes"]] == [0, 1 << 19, 1 << 20]


def test_deadline_search_names_each_cpu_tier_and_notes_one_that_is_too_small():
    options = ["documents", "--policy=ring", "--load=1", "--duration=10", "--replicas=1", "--deadline=9"]
    stdout = run_simulate(*options, "--cpu-cache-gb=0,8").stdout
    assert "cache 420,000, load 1): 1." in stdout and "cache 420,000, CPU tier 8 GiB, load 1): 1." in stdout
    assert "no larger adds little" in stdout


@pytest.mark.parametrize("initial_replica_count", [1, 16])
def test_deadline_search_finds_the_minimum_replica_count(initial_replica_count):
    options = ["documents", "--policy=least_load", "--load=6", "--duration=40", "--json=-"]
    sweep = json.loads(run_simulate(*options, "--deadline=8", "--replicas", initial_replica_count).stdout)
    min_replica_count = int(re.fullmatch(r"Fewest replicas .*: (\d+)\.", sweep["notes"][0])[1])
    p99_s = {outcome["replicas"]: outcome["score"]["first_token_p99_s"] for outcome in sweep["outcomes"]}
    assert p99_s[min_replica_count] <= 8 < p99_s[min_replica_count - 1]


def test_deadline_search_stops_early_when_the_deadline_is_infeasible():
    result = run_simulate("documents", "--policy=least_load", "--load=2", "--duration=20", "--deadline=0.01")
    assert "no number will do" in result.stdout and result.stderr.count("replicas, load") < 5


def test_capacity_is_bracketed_by_its_runs_and_appears_in_every_report(tmp_path):
    options = ["documents", "--policy=least_load,smg", "--replicas=2", "--duration=60", "--load=3"]

    result = run_simulate(
        *options, "--capacity", "--json", tmp_path / "out.json", "--html", tmp_path / "out.html"
    )

    sweep, page = json.loads((tmp_path / "out.json").read_text()), (tmp_path / "out.html").read_text()
    assert [capacity["policy"] for capacity in sweep["capacities"]] == ["least_load", "smg"]
    for capacity, note in zip(sweep["capacities"], sweep["notes"], strict=True):
        attainments = {
            (run["replicas"], run["load"]): run["score"]["good_share"]
            for run in sweep["outcomes"]
            if run["policy"] == capacity["policy"]
        }
        loads = [load for replica_count, load in attainments if replica_count == 2]
        assert attainments[2, max(load for load in loads if load <= capacity["load"])] >= 0.95
        assert attainments[2, max(loads)] < 0.95
        rate = f"{capacity['requests_per_s']:.2f}"
        assert rate in result.stdout and f"<td>{rate}</td>" in page
        assert 0 < capacity["requests_per_s"] < capacity["bound_requests_per_s"]
        min_replica_count = int(re.fullmatch(r"Fewest replicas for 95% .*: (\d+)\.", note)[1])
        assert attainments[min_replica_count - 1, 3] < 0.95 <= attainments[min_replica_count, 3]


@pytest.mark.parametrize("option", ["--slo-ttft=0.001", "--slo-tpot=0.001"])
def test_an_infeasible_slo_has_no_capacity_and_no_fleet_size(option):
    options = [
        "chat",
        "--policy=prefix",
        "--replicas=1",
        "--duration=60",
        "--load=2",
        "--capacity",
        "--json=-",
    ]
    sweep = json.loads(run_simulate(*options, option).stdout)
    assert sweep["capacities"][0]["requests_per_s"] == 0 and "no number will do" in sweep["notes"][0]
    assert 0.001 in sweep["slo"].values()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--policy", "best"], "round_robin"),
        (["--replicas", "0"], "between"),
        (["--load", "nan"], "between"),
        (["--cpu-cache-tokens=-1"], "between"),
        (["--cpu-cache-gb=inf"], "between"),
        (["--cpu-cache-gb=200GB"], "not a list"),
        (["--load", "many"], "not a list"),
        (["--deadline=1", "--replicas=2,4"], "give one"),
        (["--deadline=1", "--capacity"], "takes --slo-ttft"),
        (["--slo-tpot=0"], "between"),
        (["--profile=missing.json"], "cannot read"),
        (["agent"], "no trace was given"),
        (["--trace", "missing.jsonl"], "cannot read"),
        (["--html", "missing/report.html"], "cannot write"),
    ],
)
def test_invalid_arguments_report_the_cause(arguments, expected_message):
    result = run_simulate(*arguments)
    assert result.exit_code != 0 and expected_message in result.stderr


def test_an_invalid_trace_reports_the_line_number_and_field(tmp_path):
    (tmp_path / "trace.jsonl").write_text('\n{"timestamp": 0}\n')
    result = run_simulate(tmp_path / "trace.jsonl")
    assert result.exit_code == 1 and "line 2" in result.stderr and "input_length" in result.stderr


@pytest.mark.parametrize("load", ["1", "0.001,0.002"])
def test_the_html_report_is_reproducible_and_renders_all_zero_scores(tmp_path, load):
    options = ["documents", "--replicas=1", "--cache-tokens=1024", "--duration=2", "--load", load]
    for filename in "first.html", "second.html":
        assert run_simulate(*options, "--html", tmp_path / filename).exit_code == 0
    assert (tmp_path / "first.html").read_text() == (tmp_path / "second.html").read_text()


def test_simulate_without_html_imports_neither_pygal_nor_numpy():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "prefix_router",
        "simulate",
        "--load=1",
        "--duration=1",
    ]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "simulation.sweep" in import_log and "pygal" not in import_log and "numpy" not in import_log
