from collections import Counter, deque
from collections.abc import Mapping
from random import Random

import pytest

from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.errors import NoReplicaError, UnknownModelError
from prefix_router.scheduling.hash_ring import HashRing
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.policy import Reason
from tests.support.scheduler_harness import SchedulerHarness, generate_text

parametrize_policy = pytest.mark.parametrize("policy", POLICIES)


def count_by_replica(submissions):
    return Counter(submission.replica.name for submission in submissions)


def list_replicas(submissions):
    return [submission.replica for submission in submissions]


@pytest.mark.parametrize("replica_count", [4, 64])
@pytest.mark.parametrize("policy", ["prefix", "ring"])
def test_conversation_without_an_id_stays_on_its_replica(policy, replica_count):
    harness = SchedulerHarness(replica_count, policy)
    turns = [[harness.start_stream("system", user) for user in range(5 * replica_count)]]
    for turn_count in range(1, 4):
        turns.append([])
        for user, previous_turn in enumerate(turns[-2]):
            harness.finish(previous_turn)
            history = [(user, turn) for turn in range(turn_count)]
            turns[-1].append(harness.start_stream("system", user, *history))
    assert list_replicas(turns[-1]) == list_replicas(turns[0])
    assert max(count_by_replica(turns[-1]).values()) <= 10


def test_short_turn_after_a_long_shared_prefix_identifies_its_conversation():
    harness = SchedulerHarness()
    system_prompt = generate_text("system", size=40_000)

    def send_turn(user, turn_count):
        history = generate_text(*((user, turn) for turn in range(turn_count)), size=200)
        return harness.submit(Prompt(blocks=BlockHashes(system_prompt + history)))

    first_turns = [send_turn(user, 1) for user in range(12)]
    for submission in first_turns:
        harness.finish(submission)
    assert len(count_by_replica(first_turns)) > 1
    assert [send_turn(user, 2).replica for user in range(12)] == list_replicas(first_turns)


def test_popular_prefix_is_replicated_to_every_replica():
    harness = SchedulerHarness()
    counts = count_by_replica(
        harness.start_stream("a", "long", "system", "prompt", user) for user in range(60)
    )
    assert len(counts) == 4
    assert max(counts.values()) <= 20


def test_conversation_id_routes_unrelated_prompts_to_one_replica():
    harness = SchedulerHarness()
    submissions = [harness.complete_request(index, conversation_id="one") for index in range(8)]
    assert len(count_by_replica(submissions)) == 1
    assert submissions[-1].attempt.reason is Reason.CONVERSATION


@pytest.mark.parametrize("policy", ["prefix", "ring"])
def test_conversation_id_shared_by_all_requests_overloads_no_replica(policy):
    harness = SchedulerHarness(policy=policy)
    counts = count_by_replica(
        harness.start_stream(index, conversation_id="everything") for index in range(80)
    )
    assert max(counts.values()) <= 40


def test_conversation_migrates_from_an_owner_with_a_large_prefill_backlog_and_does_not_return():
    harness = SchedulerHarness(2)
    owner = harness.complete_request("a", "b", "c", "d").replica
    long_prefill = harness.send("huge", size=600_000, pinned_replica=owner.name)
    migrated = harness.complete_request("a", "b", "c", "d", "e")
    assert (migrated.replica is owner, migrated.attempt.reason) == (False, Reason.LOAD)
    harness.finish(long_prefill)
    assert harness.complete_request("a", "b", "c", "d", "e", "f").replica is migrated.replica


@pytest.mark.parametrize("state", ["unhealthy", "draining", "removed"])
def test_follow_up_never_goes_to_an_unschedulable_owner(state):
    harness = SchedulerHarness(2)
    registry, owner = harness.registry, harness.complete_request("a", "b", "c", "d").replica
    if state == "removed":
        registry.set_replicas({name: 1.0 for name in registry.replicas if name != owner.name})
    else:
        registry.set_state(owner.name, is_healthy=state != "unhealthy", is_draining=state == "draining")
    assert harness.complete_request("a", "b", "c", "d", "e").replica is not owner


def test_restarted_replica_has_no_cached_prefix():
    harness = SchedulerHarness()
    harness.registry.reset_cache(harness.complete_request("a", "b", "c", "d").replica.name)
    attempt = harness.complete_request("a", "b", "c", "d", "e").attempt
    assert (attempt.reason, attempt.reservation.match.cached_bytes) == (Reason.NEW, 0)


@parametrize_policy
def test_load_is_proportional_to_weight(policy):
    harness = SchedulerHarness({"small": 1.0, "large": 3.0}, policy)
    assert 130 <= count_by_replica(harness.start_stream(index) for index in range(200))["large"] <= 170


@parametrize_policy
def test_request_goes_only_to_replicas_that_serve_its_model(policy):
    harness = SchedulerHarness(3, policy)
    for name, models in {"r0": {"base"}, "r1": {"base", "adapter"}, "r2": {"other"}}.items():
        harness.registry.set_models(name, frozenset(models))
    assert set(count_by_replica(harness.start_stream(index, model="adapter") for index in range(9))) == {"r1"}
    assert len(count_by_replica(harness.start_stream("any", index) for index in range(30))) == 3
    with pytest.raises(UnknownModelError):
        harness.send("x", model="missing")
    harness.registry.set_state("r2", is_healthy=False, is_draining=False)
    with pytest.raises(NoReplicaError):
        harness.send("x", model="other")


@parametrize_policy
def test_requests_without_prompt_text_are_balanced(policy):
    harness = SchedulerHarness(policy=policy)
    assert set(count_by_replica(harness.submit(Prompt()) for _ in range(8)).values()) == {2}


def test_routers_without_shared_state_select_the_same_replica_for_a_new_prompt():
    names = [f"r{index}" for index in range(6)]
    harnesses = [SchedulerHarness(dict.fromkeys(order, 1.0)) for order in (names, reversed(names))]
    selected = [
        [harness.complete_request(index).replica.name for index in range(30)] for harness in harnesses
    ]
    assert selected[0] == selected[1]
    assert len(set(selected[0])) > 3


def test_adding_a_ring_node_remaps_only_its_share_of_keys():
    keys = [index * 0x9E3779B97F4A7C15 % 2**64 for index in range(4000)]
    before, after = HashRing(dict.fromkeys("abcd", 1.0)), HashRing(dict.fromkeys("abcde", 1.0))
    new_owners = [next(after.walk(key)) for key in keys if next(before.walk(key)) != next(after.walk(key))]
    assert set(new_owners) == {"e"}
    assert 0.15 < len(new_owners) / len(keys) < 0.25


def test_added_replicas_get_requests_although_existing_ones_cache_every_system_prompt():
    harness, running = SchedulerHarness(2), []

    def start_conversation(index):
        running.append(harness.start_stream(index % 10, "system", "prompt", ("user", index)))
        if len(running) > 4:
            harness.finish(running.pop(0))
        return running[-1]

    for index in range(100):
        start_conversation(index)
    harness.registry.set_replicas({f"r{index}": 1.0 for index in range(6)})
    counts = count_by_replica([start_conversation(index) for index in range(100, 400)][-120:])
    assert len(counts) == 6
    assert max(counts.values()) < 36


@pytest.mark.parametrize("latency_factor", [1.0, 0.4])
def test_burst_of_first_turns_is_spread_although_one_replica_is_warm_or_fast(latency_factor):
    harness = SchedulerHarness()
    harness.complete_request("system", "prompt").replica.cost_model.latency_factor = latency_factor
    prefix = generate_text("system", "prompt")[:-100]
    texts = [prefix + generate_text(("user", index), size=300) for index in range(40)]
    submissions = [harness.submit(Prompt(blocks=BlockHashes(text), stream=True)) for text in texts]
    assert max(count_by_replica(submissions).values()) <= 15


def test_sequential_client_uses_one_replica_and_interleaved_conversations_are_spread():
    sequential, interleaved = SchedulerHarness(), SchedulerHarness()
    prefix = "a", "long", "system", "prompt"
    assert len(count_by_replica(sequential.complete_request(*prefix, index) for index in range(40))) == 1
    first_turns = []
    for index in range(40):
        first_turns.append(interleaved.complete_request(*prefix, index))
        interleaved.complete_request(*prefix, max(0, index - 1), ("turn", index))
    assert max(count_by_replica(first_turns).values()) <= 20


def test_burst_is_spread_regardless_of_earlier_bursts():
    harness = SchedulerHarness()
    for burst, fast_replica in enumerate(harness.registry.replicas.values()):
        fast_replica.cost_model.latency_factor = 0.5
        submissions = [harness.send((burst, "system"), "prompt", ("user", index)) for index in range(40)]
        assert max(count_by_replica(submissions).values()) <= 16
        for submission in submissions:
            harness.finish(submission)
        fast_replica.cost_model.latency_factor = 1.0


def test_system_prompts_are_partitioned_across_caches_too_small_for_all_of_them():
    harness, rng, submissions = SchedulerHarness(cache_parts=18), Random(0), []
    for index in range(400):
        text = generate_text(rng.randrange(10), size=16_384) + generate_text(("user", index), size=300)
        submissions.append(harness.submit(Prompt(blocks=BlockHashes(text))))
        if index >= 3:
            harness.finish(submissions[-4])
    hit_count = sum(
        submission.attempt.reservation.match.cached_bytes >= 16_384 for submission in submissions[100:]
    )
    assert hit_count >= 0.97 * 300
    assert max(count_by_replica(submissions).values()) <= 0.35 * 400


@parametrize_policy
def test_replica_whose_context_is_too_short_is_excluded(policy):
    harness = SchedulerHarness(3, policy, max_hold_s=0)
    for name, context_tokens in {"r0": 2048, "r1": 8192, "r2": 16384}.items():
        harness.registry.set_models(name, frozenset({"m"}), context_tokens)

    def collect_replica_names(part_count):  # A part is 1,024 tokens.
        return {
            harness.start_stream((part_count, index), *range(part_count - 1)).replica.name
            for index in range(30)
        }

    assert collect_replica_names(1) == {"r0", "r1", "r2"}
    assert collect_replica_names(3) == {"r1", "r2"}
    assert collect_replica_names(7) == collect_replica_names(30) == {"r2"}


def snapshot_state(value, visited):
    """A comparable deep copy of `value`, including the order of mappings. `visited` breaks cycles."""
    if value is None or isinstance(value, int | float | str | bytes | frozenset) or callable(value):
        return value
    if isinstance(value, list | tuple | deque):
        return [snapshot_state(item, visited) for item in value]
    if isinstance(value, Mapping):
        return [snapshot_state(item, visited) for item in value.items()]
    if id(value) in visited or isinstance(value, HashRing):  # A ring is large, and has no mutators.
        return id(value)
    visited.add(id(value))
    names = vars(value) if hasattr(value, "__dict__") else value.__slots__
    return {name: snapshot_state(getattr(value, name), visited) for name in names}


class MutationCheckingPolicy:
    """Asserts that the wrapped policy leaves its arguments unchanged."""

    def __init__(self, policy):
        self.policy, self.snapshots = policy, []

    def select(self, request, candidates, affinity, now):
        if blocks := request.prompt.blocks:  # `hash_partial_blocks` memoizes, which is not a state change.
            for block_index in range(len(blocks.hashes)):
                blocks.hash_partial_blocks(block_index)
        for replica in candidates:  # Nor is `advance`, which only evaluates the timeline at `now`.
            replica.load.advance(now)
        before = snapshot_state([request, candidates, affinity], set())
        selection = self.policy.select(request, candidates, affinity, now)
        assert snapshot_state([request, candidates, affinity], set()) == before
        self.snapshots.append(before)
        return selection


@pytest.mark.parametrize("replica_count", [3, 20])  # Past 16, the prefix policy samples its candidates.
@parametrize_policy
def test_select_does_not_mutate_its_arguments(policy, replica_count):
    harness = SchedulerHarness(replica_count, policy)
    checker = harness.scheduler.policy = MutationCheckingPolicy(harness.scheduler.policy)
    users = range(8)
    for turn_count in range(2):
        for user in users:
            parts = "system", "system", user, *["turn"] * turn_count
            submission = harness.start_stream(*parts, size=1000, conversation_id="id" if user % 2 else None)
            if user % 3:
                harness.finish(submission)
    harness.submit(Prompt())
    harness.submit(Prompt(), conversation_id="id")
    assert len(checker.snapshots) == 2 * len(users) + 2
    # The snapshots detect the scheduler's own writes to the replicas and the affinity table.
    assert all(first != second for first, second in zip(*checker.snapshots[:2], strict=True))
