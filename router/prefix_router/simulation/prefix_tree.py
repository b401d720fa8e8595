"""Infers, from a recording's hashes, which token blocks each prompt shares with earlier prompts.

Each prompt is a node whose parent is the earlier prompt with the longest common prefix. Memory therefore
grows with the number of prompts, not with their length.
"""

from dataclasses import dataclass, field

from prefix_router.observability.recording.format import DIGEST_BYTES, SEGMENT_OFFSETS, RecordedRequest


@dataclass(slots=True)
class PromptNode:
    request: RecordedRequest
    prompt_tokens: int
    conversation_id: int
    # The length of the prefix shared with the parent.
    shared_bytes: int = 0
    shared_tokens: int = 0
    block_ids: list[int] = field(default_factory=list)  # Covers the prompt and the output.
    has_next_turn: bool = False

    def estimate_prefix_tokens(self, prefix_bytes: int) -> int:
        """Interpolates linearly over the part of the prompt that is not shared with the parent."""
        fraction = max(0, prefix_bytes - self.shared_bytes) / max(
            1, self.request.prompt_bytes - self.shared_bytes
        )
        return self.shared_tokens + round(min(1, fraction) * (self.prompt_tokens - self.shared_tokens))


class PrefixTree:
    def __init__(self, block_tokens: int) -> None:
        self.block_id_count = 0
        self._block_tokens = block_tokens
        self._node_count = 0
        # Keyed by a node's digests up to and including the first that differs from its parent's.
        self._nodes_by_branch: dict[bytes, PromptNode] = {}

    def add_request(self, request: RecordedRequest, prompt_tokens: int) -> PromptNode:
        """Requests must be added in order of arrival."""
        node = PromptNode(request, prompt_tokens, self._node_count)
        self._node_count += 1
        parent, matched_digests = self._find_longest_match(request.hashes)
        if parent:
            _inherit_prefix(node, parent, matched_digests, self._block_tokens)
        self._nodes_by_branch.setdefault(request.hashes[: (matched_digests + 1) * DIGEST_BYTES], node)
        # The last output token has no KV, because it is never fed back to the model.
        block_count = (prompt_tokens + max(0, request.output_tokens - 1)) // self._block_tokens + 1
        first_new_id = self.block_id_count
        self.block_id_count += block_count - len(node.block_ids)
        node.block_ids += range(first_new_id, self.block_id_count)
        return node

    def _find_longest_match(self, digests: bytes) -> tuple[PromptNode | None, int]:
        """Returns the earliest node with the most leading digests equal to `digests`, and their count."""
        best_node, matched_digests = None, 0
        while matched_digests * DIGEST_BYTES < len(digests):
            node = self._nodes_by_branch.get(digests[: (matched_digests + 1) * DIGEST_BYTES])
            if node is None:
                break
            best_node = node
            matched_digests = _count_common_prefix_bytes(digests, node.request.hashes) // DIGEST_BYTES
        return best_node, matched_digests


def _inherit_prefix(node: PromptNode, parent: PromptNode, matched_digests: int, block_tokens: int) -> None:
    request, parent_request = node.request, parent.request
    shared_bytes = min(SEGMENT_OFFSETS[matched_digests], parent_request.prompt_bytes, request.prompt_bytes)
    shared_tokens = parent.estimate_prefix_tokens(shared_bytes)
    # The parent's last digest covers a partial segment, so it differs even in the conversation's next turn.
    is_next_turn = (
        (matched_digests + 1) * DIGEST_BYTES >= len(parent_request.hashes)
        and request.prompt_bytes > parent_request.prompt_bytes
        and not parent.has_next_turn
        and request.arrived_at >= parent_request.arrived_at + parent_request.duration_s / 2
    )
    if is_next_turn:
        parent.has_next_turn, node.conversation_id = True, parent.conversation_id
        shared_bytes, shared_tokens = parent_request.prompt_bytes, parent.prompt_tokens
        tokens_with_output = shared_tokens + max(0, parent_request.output_tokens - 1)
        # Some clients and chat templates omit or rewrite the previous output. The replica's cached_tokens
        # then ends at the parent's prompt.
        is_output_rewritten = (
            request.cached_tokens
            and shared_tokens - block_tokens < request.cached_tokens <= tokens_with_output - block_tokens
        )
        if node.prompt_tokens > tokens_with_output and not is_output_rewritten:
            new_bytes, new_tokens = request.prompt_bytes - shared_bytes, node.prompt_tokens - shared_tokens
            shared_bytes += new_bytes * (tokens_with_output - shared_tokens) // new_tokens
            shared_tokens = tokens_with_output
    node.shared_bytes, node.shared_tokens = shared_bytes, min(shared_tokens, node.prompt_tokens)
    node.block_ids = parent.block_ids[: node.shared_tokens // block_tokens]


def _count_common_prefix_bytes(left: bytes, right: bytes) -> int:
    length = min(len(left), len(right))
    differing_bits = int.from_bytes(left[:length]) ^ int.from_bytes(right[:length])
    return length - (differing_bits.bit_length() + 7) // 8
