import gzip
import json
from itertools import islice

import pytest

from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import run_simulation
from prefix_router.simulation.traces import TraceError, read_trace
from prefix_router.simulation.workloads import build_workload


def build_line(*hash_ids, **fields):
    return json.dumps(
        {"input_length": 512 * len(hash_ids), "output_length": 9, "hash_ids": hash_ids, **fields}
    )


VALID_LINE = build_line(5, 6, timestamp=0)
VALID_TRACE = f"{VALID_LINE}\n{build_line(5, 7, timestamp=900)}\n"


@pytest.fixture
def load_trace(tmp_path):
    def write_and_read(*parts):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(parts[0] if isinstance(parts[0], bytes) else "\n".join(parts).encode())
        return read_trace(path)

    return write_and_read


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(VALID_TRACE.encode(), mtime=0),
        VALID_TRACE.encode("utf-8-sig"),
        VALID_TRACE.replace("\n", "\r\n \r\n").encode(),
        VALID_TRACE.replace("900", '"900"').encode(),
    ],
)
def test_gzip_bom_crlf_and_quoted_numbers_parse_to_the_same_trace(load_trace, data):
    assert load_trace(data) == load_trace(VALID_TRACE)


@pytest.mark.parametrize(
    ("invalid_line", "cause"),
    [
        ('{"timestamp": 3,', "truncated"),
        ('{"timestamp": 3, "input_length": 1, "hash_ids": [1]}', "output_length"),
        (build_line(1, timestamp=-1), "timestamp"),
        (build_line(1, timestamp=1, input_length=600), "needs 2 hash_ids"),
        (build_line("x", timestamp=1), "hash_ids"),
        (build_line(1), "timestamp or a session_id"),
        (build_line(1, session_id="a"), "starts a session"),
        ("[" + VALID_LINE + "]", "one JSON object a line"),
        pytest.param("x" * (2 << 20), "too long", id="huge"),
    ],
)
def test_an_invalid_line_reports_its_number_and_cause(load_trace, invalid_line, cause):
    with pytest.raises(TraceError, match=f"line 3: .*{cause}"):
        load_trace(VALID_LINE, "", invalid_line)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "no requests"),
        (VALID_TRACE.encode("utf-16"), "UTF-8"),
        (gzip.compress(VALID_TRACE.encode(), mtime=0)[:-12], "gzip"),
    ],
)
def test_an_invalid_file_reports_the_cause(load_trace, data, cause):
    with pytest.raises(TraceError, match=cause):
        load_trace(data)


def test_a_timestamp_is_rejected_when_the_first_line_has_none(load_trace):
    with pytest.raises(TraceError, match=r"line 2: .*the first line has none"):
        load_trace(build_line(1, timestamp=None, session_id="a"), build_line(2, timestamp=5, session_id="b"))


def test_session_ids_compare_as_strings_and_an_empty_id_means_no_session(load_trace):
    trace = load_trace(*(build_line(1, timestamp=0, session_id=name) for name in (0, "0", "", "")))
    assert list(map(len, trace.group_by_session())) == [2, 1, 1]


def test_equal_ids_after_different_prefixes_are_different_blocks(load_trace):
    first, second = load_trace(build_line(1, 9, timestamp=0), build_line(2, 9, timestamp=1)).entries
    assert not set(first.hash_ids) & set(second.hash_ids)


def test_quantized_timestamps_are_jittered_and_start_from_zero(load_trace):
    trace = load_trace(*(build_line(index, timestamp=1.7e12 + index // 10 * 3000) for index in range(50)))
    workload = build_workload("trace", 3, trace)
    times = {request.pause_s for (request,) in workload.create_users() if request.pause_s < 5}
    assert (workload.duration_s, len(times)) == (5, 50)


def test_delay_is_relative_to_the_end_of_the_previous_response(load_trace):
    trace = load_trace(
        build_line(1, timestamp=0, session_id="a"), build_line(1, 2, delay=700, session_id="a")
    )
    first, second = run_simulation(build_workload("trace", 0.01, trace), "prefix", [EngineProfile()]).records[
        :2
    ]
    assert second.sent_s == pytest.approx(first.sent_s + first.end_to_end_s + 0.7)


def test_repeated_sessions_reuse_only_blocks_shared_between_sessions(load_trace):
    trace = load_trace(*(build_line(0, index, session_id=index, delay=90_000) for index in (1, 2)))
    (user,) = build_workload("rollout", 1, trace).create_users()
    requests = list(islice(user, 6))
    assert [len({request.block_ids[block] for request in requests}) for block in (0, 1)] == [1, 6]
    assert {request.pause_s for request in requests[1:]} == {6}
