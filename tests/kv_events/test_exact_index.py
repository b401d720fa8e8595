"""Predictions from KV events. An engine block is 256 bytes of text and 64 tokens."""

from itertools import count

import pytest

from prefix_router.kvcache.exact.block_table import BlockTable
from prefix_router.kvcache.exact.prompt_tracker import PromptTracker
from prefix_router.kvcache.tiers import NO_MATCH, PrefixMatch
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.session_id import PromptSummary, format_session_id
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.kv_events import (
    BLOCK_BYTES,
    CLEARED,
    apply_events,
    build_offloads,
    build_removals,
    build_store,
    hash_engine_blocks,
)

MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}


def generate_text(seed, size):
    return generate_prose(seed, size + 100).encode()[:size]


SYSTEM = generate_text("system", 13_312)  # 52 blocks. The last whole router block ends at 12,288.
FIRST_TURN = SYSTEM + generate_text("first", 3200)  # 64.5 blocks.
OUTPUT = generate_text("output", 1024)
SECOND_TURN = FIRST_TURN + OUTPUT + generate_text("second", 3072)
HASHES = hash_engine_blocks(FIRST_TURN)
WHOLE = PrefixMatch(len(FIRST_TURN), True, len(FIRST_TURN), len(FIRST_TURN))


class Replica:
    def __init__(self):
        self.table, self.tracker, self.nonces = BlockTable(), PromptTracker(), count()

    def apply(self, events):
        return self.tracker.apply_update(apply_events(self.table, events))

    def start(self, text, session_id=None):
        blocks = BlockHashes(text)
        session_id = session_id or format_session_id(blocks.hashes, blocks.size, None, next(self.nonces))
        return self.tracker.start_prompt(session_id, blocks)

    def finish(self, prompt, prompt_tokens=0):
        self.tracker.finish_prompt(prompt, True, prompt_tokens)
        self.tracker.expire_prompt(prompt)

    def serve(self, text, hit_count=0, output=b"", session_id=None, has_usage=True, extra_events=()):
        prompt, hashes = self.start(text, session_id), [None, *hash_engine_blocks(text + output)]
        prompt_count = len(text) // BLOCK_BYTES
        stored_hashes = hashes[hit_count + 1 : prompt_count + 1]
        self.apply([build_store(stored_hashes, hashes[hit_count], prompt.session_id), *extra_events])
        for index in range(prompt_count + 1, len(hashes)):
            self.apply([build_store([hashes[index]], hashes[index - 1], prompt.session_id)])
        self.finish(prompt, has_usage * len(text) // 4)

    def match(self, text, estimate=NO_MATCH):
        return self.tracker.index.correct_match(BlockHashes(text), estimate)


@pytest.fixture
def replica():
    return Replica()


@pytest.mark.parametrize("has_usage", [True, False])
@pytest.mark.parametrize("session_id", [None, "from-the-body"])
def test_a_prompt_moves_down_the_tiers(replica, session_id, has_usage):
    offloads = build_offloads(HASHES) + build_offloads(HASHES[:40], "STORAGE")
    replica.serve(
        FIRST_TURN, output=OUTPUT, session_id=session_id, has_usage=has_usage, extra_events=offloads
    )
    assert replica.match(SECOND_TURN) == PrefixMatch(16_512, True, 16_512, 16_512, exact_tokens=4096)
    replica.apply(build_removals(hash_engine_blocks(FIRST_TURN + OUTPUT)[10:]))
    assert replica.match(SECOND_TURN) == PrefixMatch(16_512, True, 16_512, 2688, exact_tokens=4096)
    replica.apply(build_removals(HASHES[20:], "CPU"))
    assert replica.match(SECOND_TURN, WHOLE) == PrefixMatch(10_368, False, 5248, 2688, exact_tokens=2560)


def test_an_evicted_prompt_overrules_the_estimate_and_an_unknown_one_does_not(replica):
    assert replica.match(SECOND_TURN, WHOLE) == WHOLE
    replica.serve(FIRST_TURN)
    replica.apply(build_removals(HASHES))
    assert replica.match(SECOND_TURN, WHOLE) == NO_MATCH


def test_the_estimate_stands_during_a_prefill_and_after_a_reset(replica):
    prompt = replica.start(FIRST_TURN)
    replica.apply([build_store(HASHES[:30], None, prompt.session_id)])
    assert replica.match(SECOND_TURN, WHOLE) == WHOLE
    replica.apply([build_store(HASHES[30:], HASHES[29], prompt.session_id)])
    replica.finish(prompt)
    assert replica.match(SECOND_TURN).exact_tokens == 4096
    replica.table.reset()
    replica.apply([])
    assert (replica.match(SECOND_TURN), replica.match(SECOND_TURN, WHOLE)) == (NO_MATCH, WHOLE)


def test_a_cancelled_prefill_leaves_no_record(replica):
    prompt = replica.start(FIRST_TURN)
    replica.tracker.finish_prompt(prompt, False, 0)
    replica.apply([build_store(HASHES[:30], None, prompt.session_id)])
    replica.tracker.expire_prompt(prompt)
    assert replica.match(SECOND_TURN) == NO_MATCH


@pytest.mark.parametrize("attribute", ["has_cpu_tier", "has_store"])
def test_a_tier_without_events_keeps_its_estimate(replica, attribute):
    setattr(replica.tracker.index, attribute, True)
    replica.serve(FIRST_TURN)
    replica.apply(build_removals(HASHES))
    local_bytes = 16_512 if attribute == "has_cpu_tier" else 0
    assert replica.match(SECOND_TURN, WHOLE) == PrefixMatch(16_512, True, local_bytes, 0)


def test_a_junction_inside_a_router_block_is_learned(replica):
    replica.serve(FIRST_TURN)
    assert replica.match(SYSTEM + generate_text("b", 2000)) == PrefixMatch(12_288, False, 12_288, 12_288)
    replica.serve(SYSTEM + generate_text("b", 2000), hit_count=52)
    assert replica.match(SYSTEM + generate_text("c", 2000)).exact_tokens == 52 * 64


def test_a_shared_prefix_outlasts_the_prompt_that_owned_its_router_hashes(replica):
    replica.apply([build_store(HASHES[:52])])
    replica.serve(FIRST_TURN, hit_count=52)
    replica.serve(sibling := SYSTEM + generate_text("b", 2000), hit_count=52)
    replica.apply(build_removals(HASHES[52:]))
    third = SYSTEM + generate_text("c", 2000)
    assert replica.match(third).exact_tokens == replica.match(SECOND_TURN, WHOLE).exact_tokens == 52 * 64
    replica.apply(build_removals(hash_engine_blocks(sibling)))
    assert replica.match(third, PrefixMatch(12_288, False, 12_288, 12_288)) == NO_MATCH


def test_one_later_divergence_does_not_move_a_junction(replica):
    replica.serve(FIRST_TURN)
    replica.serve(SYSTEM + generate_text("b", 2000), hit_count=52)
    replica.serve(FIRST_TURN[:14_100] + generate_text("c", 2000), hit_count=55)
    assert replica.match(SYSTEM + generate_text("d", 2000)).exact_tokens == 52 * 64


@pytest.mark.parametrize("text", [FIRST_TURN + b"x" * 64, SECOND_TURN + bytes(500)], ids=["run", "child run"])
def test_a_hit_ends_at_the_first_block_that_the_cpu_tier_evicted(replica, text):
    hashes = hash_engine_blocks(SECOND_TURN)
    replica.serve(FIRST_TURN, extra_events=build_offloads(HASHES))
    replica.serve(SECOND_TURN, hit_count=64, extra_events=build_offloads(hashes[64:]))
    replica.apply(build_removals(hashes[10:]) + build_removals(HASHES[20:30], "CPU"))
    assert replica.match(text).exact_tokens == 20 * 64
    replica.apply(build_offloads(HASHES[20:30]))
    assert replica.match(text).exact_tokens >= 64 * 64


def test_an_evicted_turn_with_no_whole_router_block_of_its_own_overrules_the_estimate(replica):
    replica.serve(FIRST_TURN)
    replica.serve(short_turn := SYSTEM + generate_text("b", 512), hit_count=52)
    replica.apply(build_removals(hash_engine_blocks(short_turn)[52:]))
    estimate = PrefixMatch(len(short_turn), True, len(short_turn), len(short_turn))
    assert replica.match(short_turn + generate_text("c", 2000), estimate).exact_tokens == 52 * 64


def test_a_rewritten_history_hits_up_to_an_evicted_turn_that_a_later_one_stored_again(replica):
    replica.serve(FIRST_TURN)
    replica.serve(SYSTEM + generate_text("b", 2000), hit_count=52)
    replica.serve(short_turn := SYSTEM + generate_text("c", 832), hit_count=52)
    replica.apply(build_removals(hash_engine_blocks(short_turn)[52:]))
    replica.serve(short_turn + generate_text("with reasoning", 3000), hit_count=52)
    assert replica.match(short_turn + generate_text("without", 3000)).exact_tokens == 55 * 64


@pytest.mark.parametrize(("hit_count", "expected_count"), [(68, 84), (64, 80)])
def test_whether_output_is_reused_is_learned(replica, hit_count, expected_count):
    replica.serve(FIRST_TURN, output=OUTPUT if hit_count == 68 else OUTPUT[::-1])
    replica.serve(SECOND_TURN, hit_count, OUTPUT)
    assert replica.match(SECOND_TURN + OUTPUT + bytes(500)).exact_tokens == expected_count * 64


def test_a_turn_that_fills_no_block_still_has_a_record(replica):
    replica.serve(FIRST_TURN)
    replica.finish(replica.start(FIRST_TURN + b"x" * 64))
    assert replica.match(FIRST_TURN + b"x" * 500) == PrefixMatch(
        16_576, True, 16_576, 16_576, exact_tokens=4096
    )


def test_a_reported_hit_is_not_counted_as_a_copy(replica):
    replica.serve(FIRST_TURN)
    replica.apply([build_store(HASHES[:50]), *build_removals(HASHES)])
    assert replica.match(SECOND_TURN) == NO_MATCH


def test_clearing_keeps_the_cpu_tier_until_it_stores_a_block_again(replica):
    other_text = generate_text("other", 5120)
    replica.serve(FIRST_TURN, extra_events=build_offloads(HASHES))
    replica.serve(other_text, extra_events=(offloads := build_offloads(hash_engine_blocks(other_text))))
    replica.apply([CLEARED])
    assert replica.match(SECOND_TURN) == PrefixMatch(16_512, True, 16_512, 0, exact_tokens=4096)
    replica.serve(other_text, extra_events=offloads)
    assert replica.match(SECOND_TURN, WHOLE) == NO_MATCH


def test_a_hybrid_model_hits_only_where_it_kept_state(replica):
    replica.serve(FIRST_TURN, extra_events=[build_store(HASHES[-1:], **MAMBA)])
    assert replica.match(SECOND_TURN).exact_tokens == 4096
    sibling, third = SYSTEM + generate_text("b", 2000), SYSTEM + generate_text("c", 2000)
    assert (replica.match(sibling).cached_bytes, replica.match(sibling).hit_bytes) == (12_288, 0)
    replica.serve(sibling, extra_events=[build_store(HASHES[51:52], **MAMBA)])
    assert replica.match(third).exact_tokens == 52 * 64
    replica.apply(build_offloads(HASHES[51:52], group=1) + build_removals(HASHES[51:], group=1))
    match = replica.match(SECOND_TURN)
    assert (match.exact_tokens, match.cached_bytes, match.gpu_bytes) == (52 * 64, 16_512, 0)


@pytest.mark.parametrize(("question_bytes", "expected_count"), [(64, 64), (384, 0)])
def test_a_second_question_hits_the_state_at_the_end_of_a_short_first_one(
    replica, question_bytes, expected_count
):
    replica.apply([build_store([1]), build_store([1], **MAMBA)])
    replica.serve(FIRST_TURN, extra_events=[build_store(HASHES[-1:], **MAMBA)])
    match = replica.match(FIRST_TURN[:-question_bytes] + b"?" * 300)
    assert (match.cached_bytes > 14_000, match.exact_tokens) == (True, expected_count * 64)


def test_a_junction_is_learned_after_a_load_from_the_cpu_tier(replica):
    replica.serve(FIRST_TURN, extra_events=build_offloads(HASHES))
    replica.apply(build_removals(HASHES))
    prompt = replica.start(SYSTEM + b"?" * 300)
    replica.apply([build_store(HASHES[:52], None, prompt.session_id)])
    replica.apply([build_store([1], HASHES[51], prompt.session_id)])
    assert replica.match(SYSTEM + b"!" * 300).exact_tokens == 52 * 64


@pytest.mark.parametrize("hit_count", [0, 52])
def test_another_routers_prompt_is_known_from_its_session_id(replica, hit_count):
    """With `hit_count`, its first blocks were stored before the first event received."""
    blocks, parent = BlockHashes(FIRST_TURN), HASHES[hit_count - 1] if hit_count else None
    session_id = format_session_id(blocks.hashes, blocks.size, 77, 1)
    summaries = replica.apply([build_store(HASHES[hit_count:], parent, session_id)])
    assert summaries == [PromptSummary(blocks.hashes[-2:], blocks.size, 77)]
    match = replica.match(SECOND_TURN)
    assert (match.cached_bytes, match.is_continuation, match.gpu_bytes) == (16_512, True, 16_512)
    replica.apply(build_removals(HASHES))
    assert replica.match(SECOND_TURN) == NO_MATCH


def test_concurrent_prompts_with_one_session_id_are_not_paired(replica):
    other_text = generate_text("other", 5000)
    prompts = [replica.start(text, "shared") for text in (other_text, FIRST_TURN)]
    replica.apply([build_store(HASHES, None, "shared")])
    for prompt in prompts:
        replica.finish(prompt)
    assert replica.match(other_text) == replica.match(SECOND_TURN) == NO_MATCH
    assert replica.tracker.unreported_count == 0
