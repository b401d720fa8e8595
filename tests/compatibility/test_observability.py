"""Metrics, admin JSON, the request log and recordings against the golden files. See `generate_golden`."""

import pytest

from loadtests.support.processes import ROUTER_COMMAND
from tests.compatibility.capture_admin import capture_admin, infer_recording_schemas, parse_json_lines
from tests.compatibility.capture_commands import RELEASED_RECORDING, TESTS_DIRECTORY
from tests.compatibility.golden_files import find_schema_violations, read_golden

GOLDEN = read_golden("admin")


@pytest.fixture(scope="module")
def admin_output(tmp_path_factory):
    return capture_admin(ROUTER_COMMAND, tmp_path_factory.mktemp("admin"))


def test_released_metrics_keep_their_names_types_and_labels(admin_output):
    assert GOLDEN["metrics"].keys() - admin_output["metrics"].keys() == set()
    for name, expected in GOLDEN["metrics"].items():
        actual = admin_output["metrics"][name]
        assert (actual["type"], actual["labels"]) == (expected["type"], expected["labels"]), name


def test_released_metrics_keep_their_buckets_and_enum_label_values(admin_output):
    for name, expected in GOLDEN["metrics"].items():
        for label, expected_values in expected["values"].items():
            actual_values = admin_output["metrics"][name]["values"][label]
            if label == "le":
                assert actual_values == expected_values, name
            else:
                assert set(actual_values) >= set(expected_values), name


def test_metrics_have_no_created_series(admin_output):
    assert [name for name in admin_output["metrics"] if name.endswith("_created")] == []


@pytest.mark.parametrize("name", GOLDEN["schemas"])
def test_json_keeps_the_released_fields_and_types(admin_output, name):
    assert find_schema_violations(admin_output["schemas"][name], GOLDEN["schemas"][name]) == []


def test_recording_has_the_released_fields_and_types(admin_output):
    schemas = admin_output["recording_schemas"]

    assert schemas.keys() == GOLDEN["recording_schemas"].keys()
    for line_type, expected_schema in GOLDEN["recording_schemas"].items():
        assert find_schema_violations(schemas[line_type], expected_schema) == []


def test_recording_has_the_released_header_and_hashes_for_a_fixed_secret(admin_output):
    assert admin_output["recording_values"] == GOLDEN["recording_values"]


def test_sample_recording_has_the_released_format():
    lines = parse_json_lines((TESTS_DIRECTORY / RELEASED_RECORDING).read_text())

    schemas = infer_recording_schemas(lines)

    assert schemas.keys() == GOLDEN["recording_schemas"].keys()
    for line_type, schema in schemas.items():  # The sample omits the optional usage fields.
        assert schema.items() <= GOLDEN["recording_schemas"][line_type].items()
