"""The seeded requests of `loadtests.cache_check`, and the engine model's hits on them."""

from collections.abc import Iterator
from itertools import batched, islice
from random import Random
from typing import NamedTuple

from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.engine import Engine, Sequence
from prefix_router.simulation.profile import EngineProfile

MAX_PROMPT_TOKENS = 4000


class Request(NamedTuple):
    prompts: tuple[list[int], ...]  # They run concurrently.
    output_tokens: int


class Hits(NamedTuple):
    gpu_tokens: int
    cpu_tokens: int


def generate_requests(
    profile: EngineProfile, seed: int, request_count: int, batch_size: int
) -> list[Request]:
    rng = Random(seed)
    return [
        Request(prompts, rng.choice([1, 1, 2, 8, profile.block_tokens + 2]))
        for prompts in islice(
            batched(_generate_prompts(rng, profile), batch_size, strict=True), request_count
        )
    ]


def count_hits_between(before: EngineMetrics, after: EngineMetrics) -> Hits:
    return Hits(
        (after.hit_tokens or 0) - (before.hit_tokens or 0), after.cpu_hit_tokens - before.cpu_hit_tokens
    )


def simulate_hits(profile: EngineProfile, requests: list[Request]) -> list[Hits]:
    engine, block_tokens, hits = Engine(profile), profile.block_tokens, []
    for request in requests:
        before = engine.get_metrics()
        for prompt in request.prompts:
            block_hash = 0
            hashes = [
                block_hash := abs(hash((block_hash, *prompt[end - block_tokens : end])))
                for end in range(block_tokens, len(prompt) + 1, block_tokens)
            ]
            engine.add_sequence(Sequence(hashes, len(prompt), request.output_tokens))
        while engine.has_unfinished_sequences:
            engine.step()
        hits.append(count_hits_between(before, engine.get_metrics()))
    return hits


def _generate_prompts(rng: Random, profile: EngineProfile) -> Iterator[list[int]]:
    """Yield prompts of conversations that share two system prompts.

    A prompt is extended, repeated, reset to a system prompt or truncated to a block boundary.
    """

    def generate_tokens(min_count: int, max_count: int) -> list[int]:
        return rng.choices(range(100, 20_000), k=rng.randint(min_count, max_count))

    block_tokens, max_prompt_tokens = profile.block_tokens, min(profile.cache_tokens // 4, MAX_PROMPT_TOKENS)
    system_prompts = [generate_tokens(block_tokens, 4 * block_tokens) for _ in range(2)]
    # The conversations total about 1.5 times the larger tier.
    conversations = [
        rng.choice(system_prompts) + generate_tokens(0, max_prompt_tokens)
        for _ in range(3 * max(profile.cache_tokens, profile.cpu_cache_tokens) // max_prompt_tokens)
    ]
    while True:
        index = rng.randrange(len(conversations))
        prompt = conversations[index]
        if len(prompt) > max_prompt_tokens:
            prompt = rng.choice(system_prompts)
        truncated = prompt[: max(block_tokens, len(prompt) // block_tokens * block_tokens)]
        extended = prompt + generate_tokens(1, 4 * block_tokens)
        prompt = conversations[index] = rng.choice([prompt, truncated, *[extended] * 4])
        yield prompt
