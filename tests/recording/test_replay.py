"""Parsing a recording, inferring its shared blocks, and replaying it with `simulate`."""

import gzip
import json
from itertools import takewhile
from operator import eq
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from prefix_router.cli.main import app
from prefix_router.observability.recording.format import RecordedRequest, compute_keyed_hashes
from prefix_router.simulation.prefix_tree import PrefixTree
from prefix_router.simulation.recording_reader import read_recording
from prefix_router.simulation.synthetic_text import generate_prose
from prefix_router.simulation.traces import TraceError

# Recorded in front of vLLM by the release that introduced the format. Never edit it.
RECORDING_V1_PATH = Path(__file__).with_name("recording-v1.jsonl")
BLOCK_TOKENS = 16


def add_prompt(tree, arrival_s, text, output_tokens=1, **fields):
    """Adds `text` to `tree` at four bytes per token."""
    request = RecordedRequest(
        arrival_s,
        len(text),
        compute_keyed_hashes(text.encode(), 0, b"key"),
        0,
        0.5,
        output_tokens,
        1,
        **fields,
    )
    return tree.add_request(request, len(text) // 4)


def get_common_prefix_length(left, right):
    return sum(takewhile(bool, map(eq, left, right, strict=False)))


def count_shared_tokens(left, right):
    return get_common_prefix_length(left.block_ids, right.block_ids) * BLOCK_TOKENS


def run_simulate(*arguments):
    result = CliRunner().invoke(app, ["simulate", *map(str, arguments), "--json=-"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@settings(deadline=None, derandomize=True, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 7), st.floats(0, 1), st.integers(100, 30_000)), min_size=2, max_size=8)
)
def test_shared_blocks_match_the_common_prefix_of_the_texts(edits):
    tree, texts, nodes = PrefixTree(BLOCK_TOKENS), [""], []
    for index, (source_index, prefix_fraction, size) in enumerate(edits):
        source_text = texts[source_index % len(texts)]
        texts.append(
            source_text[: int(len(source_text) * prefix_fraction)] + generate_prose(str(index), size)
        )
        nodes.append(add_prompt(tree, index, texts[-1]))

    for text, node in zip(texts[1:-1], nodes, strict=False):
        expected_tokens = get_common_prefix_length(text, texts[-1]) / 4
        assert count_shared_tokens(node, nodes[-1]) == pytest.approx(
            expected_tokens, rel=0.04, abs=2 * BLOCK_TOKENS + 4
        )


@pytest.mark.parametrize(
    ("cached_tokens", "expected_tokens"), [(None, 1296), (1296, 1296), (0, 1296), (992, 992)]
)
def test_the_next_turn_shares_output_blocks_unless_cached_tokens_excludes_them(
    cached_tokens, expected_tokens
):
    tree, question = PrefixTree(BLOCK_TOKENS), generate_prose("question", 4010)
    first = add_prompt(tree, 0, question, output_tokens=300)
    second = add_prompt(
        tree, 1, question + generate_prose("output and next question", 2000), cached_tokens=cached_tokens
    )
    assert (
        count_shared_tokens(first, second) == expected_tokens
        and second.conversation_id == first.conversation_id
    )


def test_a_repeated_prompt_shares_no_output_blocks_and_an_unparsed_prompt_shares_nothing():
    tree = PrefixTree(BLOCK_TOKENS)
    assert (
        count_shared_tokens(
            *(
                add_prompt(tree, arrival_s, generate_prose("", 4096), output_tokens=300)
                for arrival_s in (0, 1)
            )
        )
        == 1024
    )
    assert (
        count_shared_tokens(
            *(tree.add_request(RecordedRequest(arrival_s, 0, b"", 0, 1, 9, 1), 500) for arrival_s in (2, 4))
        )
        == 0
    )


def test_version_1_recording_is_readable():
    recording = read_recording(RECORDING_V1_PATH)
    assert (recording.policy, recording.replica_count, len(recording.trace.entries)) == ("prefix", 3, 30)
    assert (recording.profile.cache_tokens, recording.profile.block_tokens) == (38_400, 64)
    assert recording.profile.cpu_cache_tokens == 0


def write_recording_with_tiers(directory, cpu_cache_sizes):
    lines = list(map(json.loads, RECORDING_V1_PATH.read_text().splitlines()))
    for line in lines:
        for replica, size in zip(line.get("replicas", ()), cpu_cache_sizes, strict=False):
            replica |= {"cpu_cache_tokens": size, "load_token_s": 5e-6, "kv_bytes_per_token": 4096}
    (directory / "tiers.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return directory / "tiers.jsonl"


def test_a_replay_uses_the_median_recorded_tier_and_also_doubles_it(tmp_path):
    sweep = run_simulate(write_recording_with_tiers(tmp_path, [100_000, 0, 300_000]))

    assert [run["cpu_cache_tokens"] for run in sweep["outcomes"]] == [100_000] * 3 + [200_000] + [100_000] * 3
    assert (sweep["load_token_s"], sweep["kv_bytes_per_token"]) == (5e-6, 4096)
    assert "Only 2 of the replicas had a CPU tier" in sweep["notes"][-1]


def test_cpu_cache_gb_on_a_version_1_recording_changes_only_the_tier():
    outcomes = run_simulate(RECORDING_V1_PATH, "--cpu-cache-gb=0,16")["outcomes"]
    assert [(run["policy"], run["replicas"], run["cpu_cache_tokens"]) for run in outcomes] == [
        ("prefix", 3, 0),
        ("prefix", 3, 131_072),
    ]


@pytest.mark.parametrize(
    "transform",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.replace(b'"in_flight"', b'"added_later":1,"in_flight"'),
    ],
    ids=["gzip", "windows", "new field"],
)
def test_gzip_bom_crlf_and_unknown_fields_parse_to_the_same_recording(tmp_path, transform):
    (tmp_path / RECORDING_V1_PATH.name).write_bytes(transform(RECORDING_V1_PATH.read_bytes()))
    assert read_recording(tmp_path / RECORDING_V1_PATH.name) == read_recording(RECORDING_V1_PATH)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"version":1', b'"version":2', "line 1: a version 2 recording"),
        (b'"size":', b'"size":1', "line 3: its hashes do not fit"),
        (b'"size":', b'"size":-', "line 3: .*size"),
        (b'"size":', b"\n", "line 3: "),
    ],
)
def test_an_invalid_line_reports_its_number_and_cause(tmp_path, old, new, cause):
    (tmp_path / "bad.jsonl").write_bytes(RECORDING_V1_PATH.read_bytes().replace(old, new, 1))
    with pytest.raises(TraceError, match=cause):
        read_recording(tmp_path / "bad.jsonl")


def test_a_truncated_last_line_is_skipped_and_reported(tmp_path):
    (tmp_path / RECORDING_V1_PATH.name).write_bytes(
        RECORDING_V1_PATH.read_bytes() + b'{"type":"request","at":17'
    )
    recording = read_recording(tmp_path / RECORDING_V1_PATH.name)
    assert recording.trace == read_recording(RECORDING_V1_PATH).trace and "line 33" in recording.notes[-1]


def test_files_in_a_directory_are_merged_by_time_and_a_key_change_is_reported(tmp_path):
    header, fleet, *request_lines = RECORDING_V1_PATH.read_bytes().splitlines(keepends=True)
    other_key_header = msgspec.json.encode(json.loads(header) | {"key_id": "other"}) + b"\n"
    with pytest.raises(TraceError, match="no recorded requests"):
        read_recording(tmp_path)
    for worker, first in enumerate([header, other_key_header]):
        file = tmp_path / f"traffic-20270101T000000Z-0000000{worker}.jsonl"
        file.write_bytes(b"".join([first, fleet, *request_lines[worker::2]]))

    merged = read_recording(tmp_path)

    assert merged.trace.entries == read_recording(RECORDING_V1_PATH).trace.entries
    assert "key changed" in merged.notes[-1]


def test_the_default_sweep_varies_replica_count_cache_size_and_policy():
    outcomes = run_simulate(RECORDING_V1_PATH)["outcomes"]
    assert [(run["policy"], run["replicas"], run["cache_tokens"]) for run in outcomes] == [
        ("prefix", 3, 38_400),
        ("prefix", 5, 38_400),
        ("prefix", 3, 76_800),
        *((policy, 3, 38_400) for policy in ("ring", "least_load", "round_robin")),
    ]
    assert {outcome["score"]["requests"] for outcome in outcomes} == {30}
