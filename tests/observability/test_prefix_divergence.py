"""Each kind of divergence is reported within 100 requests, on every API, with no false positives."""

import json
import uuid
from datetime import datetime, timedelta
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.observability.miss_causes import MissCause
from prefix_router.observability.prefix_divergence import sample_index
from prefix_router.observability.prefix_divergence.compare import count_common_prefix, find_divergence
from prefix_router.observability.prefix_divergence.layout import PromptLayout
from prefix_router.protocol.api import Api
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.simulation.synthetic_text import generate_prose
from tests.observability.stats_harness import APIS, StatsHarness, build_body

SYSTEM_PROMPT = generate_prose("rules", 8000)
START_TIME = datetime(2031, 3, 9, 14, 58, 7)
FIRST_NAMES = ["Ada", "Bo", "Chidi", "Dana", "Émile", "Farah", "Gus", "Hana", "Ivo", "Jun"]
LAST_NAMES = ["Stone", "Okafor", "Lind", "Rao", "Núñez", "Weiss", "Park"]
parametrize_api = pytest.mark.parametrize("api", APIS, ids=lambda api: api.value)


def generate_time(n):
    return START_TIME + timedelta(seconds=61.37 * n)


def generate_name(n):
    return f"{FIRST_NAMES[n % 10]} {LAST_NAMES[n % 7]}"


def generate_hex_id(n):
    return f"{Random(n).getrandbits(128):032x}"


def build_tools(count=8):
    return [{"name": f"tool_{n}", "description": generate_prose(f"tool {n}", 300)} for n in range(count)]


def detect_divergences(api, bodies):
    harness = StatsHarness()
    for body in bodies:
        harness.send_request(body, api)
    return harness.detector.list_reports()


def generate_conversations(user_count, turn_count, size=500):
    """Yields (user, turns so far), with the users interleaved."""
    for turn in range(turn_count):
        for user in range(user_count):
            yield user, [generate_prose(f"{user} {n}", size + 37 * (n % 3)) for n in range(2 * turn + 1)]


CHANGING_VALUE_CASES = [
    ("timestamp", "Current date and time: ", lambda n: generate_time(n).isoformat() + "Z"),
    ("timestamp", "", lambda n: f"{generate_time(n):%A, %B %d, %Y at %I:%M %p}"),
    ("timestamp", "It is ", lambda n: generate_time(n).ctime()),
    ("timestamp", "[", lambda n: f"{generate_time(n):%d/%m/%y %H:%M}]"),
    ("timestamp", "t=", lambda n: f"{generate_time(n).timestamp():.3f}"),
    ("timestamp", "Today is ", lambda n: f"{START_TIME + timedelta(days=n):%d %b %Y}"),
    ("timestamp", "现在是", lambda n: f"{generate_time(n):%Y年%m月%d日 %H:%M}"),
    ("timestamp", "For the user Sam, on ", lambda n: f"{generate_time(n):%Y-%m-%d %H:%M:%S}"),
    ("timestamp", generate_prose("lead", 1500) + "\nClock: ", lambda n: f"{generate_time(n):%H:%M:%S}"),
    ("request_id", "Request ID: ", lambda n: str(uuid.UUID(generate_hex_id(n)))),
    ("request_id", "", lambda n: generate_hex_id(n)[:12]),
    ("request_id", "You help the user. Ref ", lambda n: f"req_{generate_hex_id(n)[:20]}"),
    ("request_id", "trace=", lambda n: "".join(Random(n).choices("abcdefXYZ", k=16))),
    ("request_id", "Request #", lambda n: str(4000 + n)),
    ("user_name", "You are talking to ", generate_name),
    ("user_name", "", lambda n: f"{generate_name(n)} is asking"),
    ("user_name", "Help ", lambda n: f"{generate_name(n).lower().replace(' ', '.')}@example.com"),
    ("user_name", "User: ", lambda n: f"user_{n * 7919}"),
    ("user_name", '{"user_name": "', lambda n: f'{FIRST_NAMES[n % 10].lower()}"}}'),
    ("user_name", "Serving ", lambda n: f"{LAST_NAMES[n % 7].lower()}{n}"),
    ("request_id", "Customer support bot [", generate_hex_id),
    ("changing_text", "Answer this: ", lambda n: generate_prose(str(n), 300)),
]


@pytest.mark.parametrize("case", range(len(CHANGING_VALUE_CASES)))
def test_changing_value_is_reported_with_its_kind_location_and_cost(case):
    kind, prefix, generate_value = CHANGING_VALUE_CASES[case]
    for api in APIS:
        bodies = [
            build_body(api, f"{prefix}{generate_value(n)}\n{SYSTEM_PROMPT}", [generate_prose(f"q{n}", 150)])
            for n in range(25)
        ]
        (report,) = detect_divergences(api, bodies)
        assert report.site.kind == kind
        assert report.site.location == ("prompt" if api is Api.COMPLETIONS else "system message")
        assert report.character_offset == len(prefix)
        assert report.lost_tokens / report.request_count == pytest.approx(len(SYSTEM_PROMPT) / 4, rel=0.05)


@parametrize_api
def test_timestamp_cost_includes_the_history_after_it(api):
    conversations = enumerate(generate_conversations(8, 10))
    bodies = [
        build_body(api, f"{generate_time(n)} {SYSTEM_PROMPT[:1000]}", turns)
        for n, (_, turns) in conversations
    ]
    (report,) = detect_divergences(api, bodies)
    assert report.site.kind == "timestamp"
    assert report.lost_tokens / report.request_count > 3 * 1000 / 4


@parametrize_api
def test_user_name_is_reported_although_later_turns_hit_the_cache(api):
    conversations = generate_conversations(20, 5, size=200)
    bodies = [
        build_body(api, f"The user is {generate_name(user)}. {SYSTEM_PROMPT}", turns)
        for user, turns in conversations
    ]
    (report,) = detect_divergences(api, bodies)
    assert (report.site.kind, report.request_count) == ("user_name", 19)


def test_several_changing_values_in_a_user_message_give_one_report():
    questions = [
        f"Sent {generate_time(n)}. {SYSTEM_PROMPT[:300]} Ticket {generate_hex_id(n)}. {SYSTEM_PROMPT}"
        for n in range(20)
    ]
    bodies = [build_body(Api.CHAT, "Be brief.", [question]) for question in questions]
    (report,) = detect_divergences(Api.CHAT, bodies)
    assert (report.site.kind, report.site.location, report.character_offset) == (
        "timestamp",
        "first user message",
        5,
    )
    assert report.lost_tokens / report.request_count > len(SYSTEM_PROMPT) / 4


def test_changing_token_id_is_reported():
    shared = Random(0).choices(range(1, 50_000), k=2000)
    (report,) = detect_divergences(Api.COMPLETIONS, [{"prompt": [1, 2, 100 + n, *shared]} for n in range(20)])
    assert (report.site.kind, report.site.location) == ("changing_text", "token-ID prompt")


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("api", APIS[:3], ids=lambda api: api.value)
def test_changing_tool_order_is_reported(api, count):
    random = Random(1)
    bodies = [
        build_body(api, SYSTEM_PROMPT, turns, random.sample(build_tools(count), count))
        for _, turns in generate_conversations(10, 6)
    ]
    (report,) = detect_divergences(api, bodies)
    assert (report.site.kind, report.site.location, report.tool_number) == ("tool_order", "tools", 1)


def test_changing_tool_description_is_reported():
    def build_changing_tools(n):
        return [
            *build_tools(2),
            {"name": "clock", "description": f"It is {generate_time(n)}"},
            *build_tools(5)[2:],
        ]

    bodies = [build_body(Api.CHAT, SYSTEM_PROMPT, [f"q{n}"], build_changing_tools(n)) for n in range(20)]
    (report,) = detect_divergences(Api.CHAT, bodies)
    assert (report.site.kind, report.tool_number) == ("tool_change", 3)


@pytest.mark.parametrize(
    "trim",
    [
        lambda turns: turns[-7:],
        lambda turns: turns if len(turns) < 9 else turns[:2] + turns[-7:],
        lambda turns: turns if len(turns) < 9 else [f"[{len(turns) - 7} turns cut]", "OK", *turns[-7:]],
    ],
    ids=["window", "first turn kept", "with a note"],
)
@parametrize_api
def test_trimmed_history_is_reported(api, trim):
    bodies = [
        build_body(api, SYSTEM_PROMPT[:2000], trim(turns)) for _, turns in generate_conversations(10, 10)
    ]
    (report,) = detect_divergences(api, bodies)
    assert report.site.kind == "trimmed_history"
    assert 400 < report.lost_tokens / report.request_count < 900


def test_trimmed_history_is_reported_for_short_repetitive_turns():
    def build_turns(user, last):
        return [
            f"Person {user}, turn {n}. " + "More of the same. " * 6 for n in range(max(0, last - 8), last + 1)
        ]

    bodies = [
        build_body(Api.CHAT, "Be brief.", build_turns(user, last))
        for last in range(0, 40, 2)
        for user in range(4)
    ]
    assert [report.site.kind for report in detect_divergences(Api.CHAT, bodies)] == ["trimmed_history"]


@pytest.mark.parametrize("expected_kind", [None, "timestamp", "trimmed_history"])
def test_repeated_tool_calls_do_not_affect_the_reported_kind(expected_kind):
    random, bodies = Random(4), []
    histories = [[{"role": "user", "content": generate_prose(f"task {n}", 200)}] for n in range(8)]
    for index, history in enumerate(histories * 10):
        messages = [history[0], *history[1:][-6:]] if expected_kind == "trimmed_history" else history[:]
        system = f"{generate_time(index)} {SYSTEM_PROMPT}" if expected_kind == "timestamp" else SYSTEM_PROMPT
        bodies.append({"tools": build_tools(), "system": system, "messages": messages})
        call_id, file = generate_hex_id(index), random.randrange(3)
        tool_use = {"type": "tool_use", "id": call_id, "name": "read", "input": {"file": file}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": generate_prose(str(file), 4000)}
        history += [{"role": "assistant", "content": [tool_use]}, {"role": "user", "content": [result]}]
    assert [report.site.kind for report in detect_divergences(Api.MESSAGES, bodies)] == (
        [expected_kind] if expected_kind else []
    )


def test_cost_is_extrapolated_beyond_the_sampled_bytes():
    system = generate_prose("long", 400_000)
    bodies = [build_body(Api.CHAT, f"{generate_time(n)} {system}", ["Hi"]) for n in range(6)]
    (report,) = detect_divergences(Api.CHAT, bodies)
    assert (report.site.location, report.character_offset) == ("system message", 0)
    assert report.lost_tokens / report.request_count == pytest.approx(100_000, rel=0.05)


def generate_agent_traffic(api):
    """The agents read the same five files, and some have the same task."""
    random, files = Random(2), [generate_prose(f"file {n}", 3000) for n in range(5)]
    histories = [[f"Fix bug {session % 7}: {generate_prose(str(session % 7), 80)}"] for session in range(12)]
    for _ in range(12):
        for history in histories:
            yield build_body(api, SYSTEM_PROMPT, history, build_tools())
            file = random.randrange(len(files))
            history += [json.dumps({"id": generate_hex_id(random.random()), "read": file}), files[file]]


def generate_search_traffic(api):
    random, passages = Random(3), [generate_prose(f"passage {n}", 900) for n in range(12)]
    for n in range(150):
        yield build_body(
            api, SYSTEM_PROMPT[:600], ["\n".join([*random.sample(passages, 4), generate_prose(f"q{n}", 90)])]
        )


def generate_chat_traffic(api):
    return [
        build_body(api, generate_prose(f"app {user % 3}", 6000), turns)
        for user, turns in generate_conversations(15, 10)
    ]


def generate_canned_response_traffic(api):
    for _, turns in generate_conversations(25, 6, size=60):
        yield build_body(
            api, SYSTEM_PROMPT, [SYSTEM_PROMPT[:900] if n % 2 else turn for n, turn in enumerate(turns)]
        )


def generate_unique_prompts(api):
    return [
        build_body(
            api, generate_prose(f"s{n}", 3000), [f"{generate_prose(f'u{n}', 2000)} {SYSTEM_PROMPT[:400]}"]
        )
        for n in range(150)
    ]


def generate_trailing_timestamps(api):
    return [
        build_body(api, SYSTEM_PROMPT, [f"{generate_prose(str(n), 600)} Sent at {generate_time(n)}"])
        for n in range(100)
    ]


@pytest.mark.parametrize(
    "generate_traffic",
    [
        generate_agent_traffic,
        generate_search_traffic,
        generate_chat_traffic,
        generate_canned_response_traffic,
        generate_unique_prompts,
        generate_trailing_timestamps,
    ],
)
@parametrize_api
def test_well_formed_traffic_gives_no_report(api, generate_traffic):
    harness = StatsHarness()
    for body in generate_traffic(api):
        harness.send_request(body, api)
        assert harness.detector.list_reports() == []


def test_different_images_give_no_report():
    def build_image_body(n):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{generate_hex_id(n)}"}}
        return {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]}

    assert detect_divergences(Api.CHAT, map(build_image_body, range(50))) == []


def test_prompts_of_different_tenants_are_not_compared():
    harness = StatsHarness()
    for n in range(20):
        harness.send_request(
            build_body(Api.CHAT, f"For {generate_name(n)}. {SYSTEM_PROMPT}", ["Hi"]), tenant=str(n)
        )
    assert harness.detector.list_reports() == []


def test_cost_in_heavy_mixed_traffic_is_estimated_from_a_bounded_sample(monkeypatch):
    insert_calls, insert = [], sample_index.SampleIndex.match_and_insert
    monkeypatch.setattr(
        sample_index.SampleIndex,
        "match_and_insert",
        lambda *arguments: insert_calls.append(1) or insert(*arguments),
    )
    harness = StatsHarness(interval_s=0.005)
    for n in range(4000):
        system = f"{generate_time(n)} {SYSTEM_PROMPT[:2000]}" if n % 4 == 0 else SYSTEM_PROMPT[-2000:]
        harness.send_request(build_body(Api.CHAT, system, [generate_hex_id(n) * 10]), flush=n % 100 == 99)
    assert [report.site.kind for report in harness.detector.list_reports()] == ["timestamp"]
    assert harness.uncached_tokens[MissCause.PREFIX_BROKEN] == pytest.approx(1000 * 2000 / 4, rel=0.3)
    assert len(insert_calls) < 4000 / 6


def test_reports_and_sampled_text_expire():
    harness = StatsHarness()
    for n in range(10):
        harness.send_request(build_body(Api.CHAT, f"{generate_time(n)} {SYSTEM_PROMPT}", ["Hi"]))
    assert harness.detector.list_reports()
    harness.now += sample_index.SAMPLE_TTL_S + 1
    harness.flush()
    index = harness.detector._index
    assert (harness.detector.list_reports(), list(index._samples), index._tables) == ([], [], {})


FRAGMENTS = st.lists(
    st.sampled_from(["\0", "\0" * 59, "user\n", "\n", "é", "12:00", SYSTEM_PROMPT[:300], SYSTEM_PROMPT[9:64]])
)
TEXTS = FRAGMENTS.map("".join)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(APIS), st.lists(TEXTS, min_size=1, max_size=4), st.lists(TEXTS, max_size=4), st.data())
def test_find_divergence_accepts_any_two_prompts(api, first, second, data):
    bodies = [
        build_body(api, first[0], turns, build_tools(data.draw(st.integers(0, 2))))
        for turns in (first, second)
    ]
    prompts = [parse_prompt(api, json.dumps(body).encode()).blocks for body in bodies]
    if all(prompts):
        current, earlier = [
            PromptLayout(blocks.text[: data.draw(st.integers(1, 3000))]) for blocks in prompts
        ]
        divergence = find_divergence(current, earlier, data.draw(st.sampled_from([0, 64, 256])))
        assert divergence is None or 0 < divergence.lost_bytes <= len(prompts[0].text)


@settings(derandomize=True)
@given(st.integers(0, 3000), st.binary(max_size=3))
def test_count_common_prefix_returns_the_exact_length(length, suffix):
    assert count_common_prefix(b"a" * length + b"b" + suffix, b"a" * length + b"c") == length
    assert count_common_prefix(b"a" * length + suffix, b"a" * length) == length
