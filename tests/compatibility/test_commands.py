"""`simulate` and `measure` against the release's golden files. See `generate_golden`."""

import json

import pytest

from loadtests.support.processes import ROUTER_COMMAND
from tests.compatibility.capture_commands import (
    RELEASED_PROFILE,
    SIMULATE_CASES,
    TESTS_DIRECTORY,
    capture_measure,
    run_simulate_case,
)
from tests.compatibility.golden_files import find_schema_violations, flatten_json, infer_schema, read_golden


def approximate_floats(document):
    return [
        (path, pytest.approx(value, rel=1e-9, abs=0) if isinstance(value, float) else value)
        for path, value in list_scalars(document)
    ]


def list_scalars(document):
    return [(path, value) for path, value in flatten_json(document) if not isinstance(value, dict | list)]


@pytest.mark.parametrize("name", SIMULATE_CASES)
def test_seeded_simulate_output_is_unchanged(name, tmp_path):
    expected = read_golden("simulate")[name]

    actual = run_simulate_case(ROUTER_COMMAND, tmp_path, name)

    assert actual["stdout"] == expected["stdout"]
    expected_schema = infer_schema(expected["json"])
    assert find_schema_violations(infer_schema(actual["json"]), expected_schema) == []
    released_scalars = [item for item in list_scalars(actual["json"]) if item[0] in expected_schema]
    assert released_scalars == approximate_floats(expected["json"])


@pytest.fixture(scope="module")
def measure_output(tmp_path_factory):
    return capture_measure(ROUTER_COMMAND, tmp_path_factory.mktemp("measure"))


def test_measure_writes_the_released_files_and_profile_fields(measure_output):
    expected = read_golden("measure")

    assert measure_output["file_names"] == expected["file_names"]
    assert measure_output["profile_version"] == expected["profile_version"]
    assert measure_output["schemas"]["profile.json"] == expected["schemas"]["profile.json"]


def test_measure_writes_the_released_timings_fields(measure_output):
    expected_schema = read_golden("measure")["schemas"]["timings.json"]

    assert find_schema_violations(measure_output["schemas"]["timings.json"], expected_schema) == []


def test_sample_profile_has_the_released_format():
    profile = json.loads((TESTS_DIRECTORY / RELEASED_PROFILE).read_text())

    assert infer_schema(profile) == read_golden("measure")["schemas"]["profile.json"]
