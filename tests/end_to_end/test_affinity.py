"""Conversations with a long shared system prompt and no session ID keep affinity and balance the load."""

import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.sdks import APIS

CONVERSATION_COUNT = 40
TURNS_PER_CONVERSATION = 5
REPLICA_SPEED = 1  # Slow enough for the conversations to overlap.


@pytest.mark.parametrize("api", APIS)
def test_forty_conversations_keep_affinity_and_balance_over_four_replicas(router, create_client, api):
    client, system = create_client(router.url), generate_prose(secrets.token_hex(), 8192)

    def run_conversation(index):
        questions = [generate_prose(f"{index} {turn}", 200) for turn in range(TURNS_PER_CONVERSATION)]
        return [
            turn.replica for turn in client.send_conversation(api, system, questions, stream=index % 2 == 0)
        ]

    with ThreadPoolExecutor(CONVERSATION_COUNT) as executor:
        replica_sequences = list(executor.map(run_conversation, range(CONVERSATION_COUNT)))

    affinity_hits = [
        earlier == later for sequence in replica_sequences for earlier, later in pairwise(sequence)
    ]
    turn_counts = Counter(replica for sequence in replica_sequences for replica in sequence)
    print(f"{api}: {sum(affinity_hits)} of {len(affinity_hits)} turns kept their replica")
    print(f"Turns per replica: {sorted(turn_counts.values())}")
    assert sum(affinity_hits) >= 0.95 * len(affinity_hits)
    assert max(turn_counts.values()) <= turn_counts.total() / 2, turn_counts
