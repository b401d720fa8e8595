"""Measures a replica's CPU tier: the TTFT of a hit in it, and its size if /metrics does not report that.

The tier is an LRU cache that repeats the GPU cache. A prompt is therefore in the tier alone once a GPU
cache's worth of other prompts has followed it, and a hit evicts nothing from the tier.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import msgspec

from prefix_router.profiler.client import CompletionTiming, ReplicaClient
from prefix_router.profiler.measurements import CpuTier, Measurements, get_median_timing
from prefix_router.profiler.prompts import NONCE_TOKENS, TextGenerator, generate_nonce
from prefix_router.protocol.engine_metrics import EngineMetrics

MAX_REPETITIONS = 3
EVICTION_FACTOR = 1.05  # Times the GPU cache: the tokens sent to evict it.
GROWTH_FACTOR = 1.25  # Of the tokens sent, between two checks for an eviction from the tier.
MAX_SENT_TOKENS = 100_000_000
MIN_BLOCK_TOKENS = 256  # The tier may store larger blocks than the GPU, and a partial block is never cached.


class _Prompt(NamedTuple):
    nonce: str
    length: int  # In tokens, as requested from the text generator.


class _BudgetExceededError(Exception):
    """The next step would end after the deadline."""


def may_have_cpu_tier(metrics: EngineMetrics) -> bool:
    """`metrics` is scraped after some traffic, since only a KV connector counts external queries."""
    return bool(metrics.cpu_cache_tokens) or metrics.external_queried_tokens != 0


class CpuTierProfiler:
    def __init__(
        self,
        client: ReplicaClient,
        measurements: Measurements,
        text_generator: TextGenerator,
        deadline: float,
        on_progress: Callable[[str], None],
    ) -> None:
        """`deadline` is on the monotonic clock. `measurements` has its prefixes, and receives the results."""
        self._client = client
        self._measurements = measurements
        self._generate_text = cache(text_generator.generate_text)
        self._deadline = deadline
        self._on_progress = on_progress
        self._gpu_tokens = measurements.metrics.cache_tokens or 0
        self._block_tokens = measurements.metrics.block_tokens or 1
        self._max_length = measurements.prefixes[-1].cold.prompt_tokens
        self._cached_tokens_by_prompt: OrderedDict[_Prompt, int] = OrderedDict()  # Least recently sent first.
        self._sent_tokens = 0  # The sum of its values.

    async def run(self) -> None:
        measurements, initial = self._measurements, await self._client.fetch_metrics()
        tier, notes = CpuTier(initial.cpu_cache_tokens or None), measurements.notes
        if tier.cache_tokens:
            measurements.cpu_tier, tier.kv_bytes_per_token = tier, initial.kv_bytes_per_token
        if not (self._gpu_tokens and measurements.has_prefix_caching and may_have_cpu_tier(initial)):
            return
        if tier.cache_tokens and tier.cache_tokens <= EVICTION_FACTOR * self._gpu_tokens:
            notes.append(
                f"The CPU tier repeats the GPU cache ({self._gpu_tokens:,} tokens) and is hardly larger, "
                "so no hit in it was timed. Raise --kv-offloading-size."
            )
            return
        try:
            await self._measure_hits()
            if not any(prefix.cpu_hit for prefix in measurements.prefixes):
                notes.append("No prompt was loaded from a CPU tier after its eviction from the GPU cache.")
                return
            measurements.cpu_tier = tier
            tier.kv_bytes_per_token = (await self._client.fetch_metrics()).kv_bytes_per_token
            if tier.cache_tokens is None:
                await self._measure_size(tier)
        except _BudgetExceededError:
            notes.append("The CPU tier experiment stopped for lack of time: raise --seconds.")

    async def _measure_hits(self) -> None:
        """Sends prompts, evicts them from the GPU, and times them again until the tier misses one."""
        prefixes, eviction_tokens = self._measurements.prefixes, int(EVICTION_FACTOR * self._gpu_tokens)
        repetition_tokens = sum(prefix.cold.prompt_tokens for prefix in prefixes)
        repetition_count = MAX_REPETITIONS
        while repetition_count > 1 and not self._has_time_for(
            eviction_tokens + 2 * repetition_count * repetition_tokens
        ):
            repetition_count -= 1
        self._check_budget(eviction_tokens + repetition_count * repetition_tokens)
        self._on_progress(f"CPU tier: evicting the GPU cache with {eviction_tokens:,} tokens")
        probes = [
            (prefix, await self._send_cold_prompt(prefix.cold.prompt_tokens))
            for prefix in prefixes[::-1] * repetition_count
        ]
        await self._send_cold_prompts(eviction_tokens)
        timings_by_length: dict[int, list[CompletionTiming]] = {}
        for prefix, prompt in reversed(probes):  # A small tier keeps only the most recent.
            timing, is_from_gpu = await self._resend_prompt(prompt)
            if not self._is_full_hit(timing):
                break
            if timing.cached_tokens and not is_from_gpu:
                timings_by_length.setdefault(prompt.length, []).append(timing)
                prefix.cpu_hit = get_median_timing(timings_by_length[prompt.length])

    async def _measure_size(self, tier: CpuTier) -> None:
        """Sends cold prompts until the oldest is evicted, then sums the hits from newest to oldest."""
        history = self._cached_tokens_by_prompt
        tier.cache_tokens, tier.size_source = self._gpu_tokens, "lower_bound"
        while True:
            oldest = next(prompt for prompt in history if prompt.length == self._max_length)
            if not self._is_full_hit((await self._resend_prompt(oldest))[0]):
                break
            tier.cache_tokens = self._sent_tokens
            if self._sent_tokens > MAX_SENT_TOKENS:
                return
            self._on_progress(f"CPU tier: it holds at least {tier.cache_tokens:,} tokens")
            await self._send_cold_prompts(int((GROWTH_FACTOR - 1) * self._sent_tokens))
        hit_tokens = 0
        for prompt in list(reversed(history)):
            timing, _ = await self._resend_prompt(prompt)
            hit_tokens += timing.cached_tokens or 0
            if not self._is_full_hit(timing):
                break
        tier.cache_tokens, tier.size_source = max(hit_tokens, self._gpu_tokens), "experiment"

    async def _send_cold_prompts(self, token_count: int) -> None:
        """Adds at least `token_count` tokens to the caches."""
        target_tokens = self._sent_tokens + token_count
        while (remaining_tokens := target_tokens - self._sent_tokens) > 0:
            length = remaining_tokens + max(MIN_BLOCK_TOKENS, self._block_tokens)
            await self._send_cold_prompt(min(length, self._max_length))

    async def _send_cold_prompt(self, length: int) -> _Prompt:
        self._check_budget(length)
        prompt = _Prompt(generate_nonce(), length)
        prompt_tokens = (await self._time_completion(prompt)).prompt_tokens
        self._cached_tokens_by_prompt[prompt] = prompt_tokens - prompt_tokens % self._block_tokens
        self._sent_tokens += self._cached_tokens_by_prompt[prompt]
        return prompt

    async def _resend_prompt(self, prompt: _Prompt) -> tuple[CompletionTiming, bool]:
        """Returns its timing, and whether the counters show a hit that was mostly in the GPU cache."""
        self._check_budget(0)
        before = await self._client.fetch_metrics()
        timing = await self._time_completion(prompt)
        after = await self._client.fetch_metrics()
        self._cached_tokens_by_prompt.move_to_end(prompt)
        gpu_tokens = (after.hit_tokens or 0) - (before.hit_tokens or 0)
        external_tokens = (after.external_hit_tokens or 0) - (before.external_hit_tokens or 0)
        if timing.cached_tokens is None:
            timing = msgspec.structs.replace(timing, cached_tokens=gpu_tokens + external_tokens)
        return timing, after.external_hit_tokens is not None and gpu_tokens > external_tokens

    async def _time_completion(self, prompt: _Prompt) -> CompletionTiming:
        text = prompt.nonce + self._generate_text(prompt.length - NONCE_TOKENS)
        return await self._client.time_completion(self._measurements.model, text)

    def _is_full_hit(self, timing: CompletionTiming) -> bool:
        return timing.prompt_tokens - (timing.cached_tokens or 0) <= max(MIN_BLOCK_TOKENS, self._block_tokens)

    def _has_time_for(self, cold_tokens: int) -> bool:
        token_s = self._measurements.estimate_cold_ttft_s(self._max_length) / self._max_length
        return time.monotonic() + cold_tokens * token_s < self._deadline

    def _check_budget(self, cold_tokens: int) -> None:
        if not self._has_time_for(cold_tokens):
            raise _BudgetExceededError
