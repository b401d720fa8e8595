from dataclasses import replace

import typer
from typer.testing import CliRunner

from loadtests import capacity
from loadtests.support.goodput.plans import PLANS


def test_saved_runs_are_skipped_and_again_repeats_only_our_policy(tmp_path, monkeypatch):
    plan = replace(PLANS["documents"], replica_count=1, duration_s=40, peer_peak_load=1, past_knee_load=2)
    monkeypatch.setitem(PLANS, "documents", plan)
    app = typer.Typer()
    app.command()(capacity.main)
    options = ["--workload=documents", "--cpu-tier=0", "--seed=0", "--policy=prefix", "--policy=smg"]
    options.append(f"--results={tmp_path / 'runs.json'}")

    first, second, third = (CliRunner().invoke(app, options + extra) for extra in ([], [], ["--again"]))

    assert "Geometric mean" in first.stdout and first.stdout.count("| 1.2x |") == 2
    assert first.stdout == second.stdout == third.stdout
    assert ", smg," in first.stderr and not second.stderr
    assert third.stderr.splitlines() == [line for line in first.stderr.splitlines() if ", prefix," in line]
