"""The causes of cache misses, with a title and a remedy for each."""

from enum import StrEnum


class MissCause(StrEnum):
    NEW = "new"
    EVICTED = "evicted"
    MOVED = "moved"
    REPLICA_LOST = "replica_lost"
    PREFIX_BROKEN = "prefix_broken"
    CACHING_OFF = "caching_off"
    LOOKUP_SKIPPED = "lookup_skipped"
    STATE_NOT_KEPT = "state_not_kept"
    UNEXPECTED = "unexpected"


# Misses that one unbounded cache would not have had, given the same prompts.
AVOIDABLE_CAUSES = (MissCause.EVICTED, MissCause.MOVED, MissCause.REPLICA_LOST, MissCause.CACHING_OFF)

TITLES_AND_REMEDIES = {
    MissCause.NEW: ("New text", "No cache could have held it."),
    MissCause.EVICTED: ("Evicted", "Add cache: a larger KV cache on each replica, or more replicas."),
    MissCause.MOVED: ("Moved for load", "Add replicas, so that the warm one has room."),
    MissCause.REPLICA_LOST: ("Replica lost", "Restart or drain fewer replicas at a time."),
    MissCause.PREFIX_BROKEN: ("Prefix broken", "Change the prompt, as the findings say."),
    MissCause.CACHING_OFF: ("Caching off", "Switch prefix caching on."),
    MissCause.LOOKUP_SKIPPED: ("Lookup skipped", "vLLM reads no cache for `echo` or `prompt_logprobs`."),
    MissCause.STATE_NOT_KEPT: (
        "State not kept",
        "Window and Mamba layers resume only at a prompt's end, or where prompts diverged before. "
        "For window layers, set vLLM's --prefix-cache-retention-interval.",
    ),
    MissCause.UNEXPECTED: (
        "Unexpected",
        "The router predicted a hit. Turn on KV events, send all traffic through the router, and check "
        "that the chat template does not rewrite earlier text.",
    ),
}
MOVED_BY_POLICY_REMEDY = (
    "Set policy: prefix. This policy sends prompts away from the replica that holds them."
)
# For evictions from vLLM replicas. `subject` is "Replica a is" or "Replicas a, b are".
NO_CPU_TIER_REMEDY = (
    "{subject} running with no CPU tier. Set vLLM's --kv-offloading-size to several times the GPU cache."
)
SMALL_CPU_TIER_REMEDY = (
    "{subject} running with a CPU tier no larger than the GPU cache, which it only repeats. "
    "Raise vLLM's --kv-offloading-size."
)
FULL_CPU_TIER_REMEDY = "Add cache: raise vLLM's --kv-offloading-size, or add replicas."
