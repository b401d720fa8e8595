"""The profiler's experiments. A nonce on the first line makes a prompt cold, so the cache is never reset.

Each experiment gets a fraction of the time budget. On a slow replica it runs fewer repetitions, and then
uses shorter prompts. The CPU tier experiment gets the time that the others leave.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from statistics import median

from prefix_router.profiler.client import (
    BadRequestError,
    CompletionTiming,
    ModelInfo,
    ProfilerError,
    ReplicaClient,
)
from prefix_router.profiler.cpu_tier import CpuTierProfiler
from prefix_router.profiler.measurements import DecodeTiming, Measurements, PrefixTiming, get_median_timing
from prefix_router.profiler.prompts import NONCE_TOKENS, TextGenerator, generate_nonce
from prefix_router.protocol.engine_metrics import EngineMetrics

PREFIX_LENGTHS = (100, 250, 500, 1000, 2000, 4000, 8000)  # In tokens.
MIN_CONTEXT_TOKENS = 512
MAX_REPETITIONS = 5
TURN_COUNT = 20
MAX_TURN_TOKENS = 300
MIN_TURN_TOKENS = 8
TIMESTAMP_PROMPT_TOKENS = 2000
TIMESTAMP_REQUEST_COUNT = 5
DECODE_TOKENS = 32
RESERVED_TOKENS = 96  # For the nonce, the question and the output.
USABLE_CONTEXT_FRACTION = 0.99  # A safety margin, because prompt lengths are estimated before sending.

PREFIX_BUDGET_FRACTION = 0.6
CONVERSATION_BUDGET_FRACTION = 0.25
TIMESTAMP_BUDGET_FRACTION = 0.1
DECODE_BUDGET_FRACTION = 0.02  # Per decode measurement, within the prefix experiment's budget.


async def run_experiments(
    client: ReplicaClient, model_name: str | None, budget_s: float, on_progress: Callable[[str], None]
) -> Measurements:
    deadline = time.monotonic() + budget_s
    model = await client.find_model(model_name)
    profiler = _Profiler(client, model, await client.fetch_metrics(), budget_s, on_progress)
    await profiler.warm_up()
    await profiler.measure_prefixes()
    await profiler.measure_conversation()
    await profiler.measure_timestamp_position()
    await CpuTierProfiler(client, profiler.measurements, profiler.text_generator, deadline, on_progress).run()
    return profiler.measurements


class _Profiler:
    def __init__(
        self,
        client: ReplicaClient,
        model: ModelInfo,
        metrics: EngineMetrics,
        budget_s: float,
        on_progress: Callable[[str], None],
    ) -> None:
        self.measurements = Measurements(model.id, metrics)
        self._client = client
        self._budget_s = budget_s
        self._on_progress = on_progress
        self.text_generator = TextGenerator()
        self._context_tokens = min(filter(None, (model.max_model_len, metrics.cache_tokens, 1 << 30)))
        if self._context_tokens < MIN_CONTEXT_TOKENS:
            raise ProfilerError(
                f"the replica's context is {self._context_tokens} tokens; "
                f"profiling needs at least {MIN_CONTEXT_TOKENS}"
            )
        usable_tokens = int(self._context_tokens * USABLE_CONTEXT_FRACTION) - RESERVED_TOKENS
        self._max_prompt_tokens = min(PREFIX_LENGTHS[-1], usable_tokens)
        if metrics.running or metrics.waiting:
            self.measurements.notes.append(
                "The replica was serving other requests, so these times are too long."
            )

    async def warm_up(self) -> None:
        """Keeps first-request latency out of the measurements, and calibrates bytes per token."""
        self._on_progress("Warming up")
        short, long = [
            await self._time_completion(generate_nonce() + self.text_generator.generate_text(token_count))
            for token_count in (20, 220)
        ]
        self.text_generator.bytes_per_token *= 200 / max(1, long.prompt_tokens - short.prompt_tokens)

    async def measure_prefixes(self) -> None:
        """Measures cold and warm TTFT at each length, and TPOT at the shortest and the longest."""
        notes, max_tokens = self.measurements.notes, self._max_prompt_tokens
        deadline = time.monotonic() + self._budget_s * PREFIX_BUDGET_FRACTION
        lengths = [*(length for length in PREFIX_LENGTHS if length * 1.2 < max_tokens), max_tokens]
        last_length = warm_prompt = None
        for index, length in enumerate(lengths):
            remaining_s = deadline - time.monotonic()
            if last_length and index > 1 and self.measurements.estimate_cold_ttft_s(length) > remaining_s:
                notes.append(f"Prefixes stop at {last_length:,} tokens for lack of time: raise --seconds.")
                break
            self._on_progress(f"Prefix of {length:,} tokens, cold and warm")
            reserved_s = (
                2 * sum(map(self.measurements.estimate_cold_ttft_s, lengths[index:])) if last_length else 0
            )
            try:
                warm_prompt = await self._measure_prefix(
                    length, (remaining_s - reserved_s) / (len(lengths) - index)
                )
            except BadRequestError:
                if index < 2:
                    raise
                notes.append(f"The replica refused a prompt of {length:,} tokens.")
                break
            if not last_length:
                await self._measure_decode(warm_prompt)
            last_length = length
        assert last_length and warm_prompt
        if last_length == max_tokens < PREFIX_LENGTHS[-1]:
            notes.append(f"Prompts were cut to fit the replica's {self._context_tokens:,} tokens.")
        self._max_prompt_tokens = last_length
        uncached_cost_s = self.measurements.estimate_cold_ttft_s(last_length) * 2 * MAX_REPETITIONS
        if self.measurements.has_prefix_caching or uncached_cost_s < deadline - time.monotonic():
            await self._measure_decode(warm_prompt)

    async def measure_conversation(self) -> None:
        """Each turn's prompt extends the previous one. The run without reuse has a new nonce per turn."""
        measurements = self.measurements

        def estimate_cost_s(turn_tokens: int) -> float:
            cold_s = sum(
                self.measurements.estimate_cold_ttft_s(turn_tokens * turn)
                for turn in range(1, TURN_COUNT + 1)
            )
            if measurements.has_prefix_caching:
                return cold_s + self.measurements.estimate_cold_ttft_s(turn_tokens * TURN_COUNT)
            return 2 * cold_s

        budget_s = self._budget_s * CONVERSATION_BUDGET_FRACTION
        turn_tokens = min(MAX_TURN_TOKENS, self._max_prompt_tokens // TURN_COUNT)
        while turn_tokens > MIN_TURN_TOKENS and estimate_cost_s(turn_tokens) > budget_s:
            turn_tokens -= 1
        self._on_progress(
            f"Conversation of {TURN_COUNT} turns of {turn_tokens} tokens, with and without reuse"
        )
        prompts = list(
            accumulate(self.text_generator.generate_text(turn_tokens, f"turn {i}") for i in range(TURN_COUNT))
        )
        nonce = generate_nonce()
        measurements.turns_reused = [await self._time_completion(nonce + prompt) for prompt in prompts]
        measurements.turns_not_reused = [
            await self._time_completion(generate_nonce() + prompt) for prompt in prompts
        ]

    async def measure_timestamp_position(self) -> None:
        """Repeats one prompt with a changing timestamp, first at its start and then at its end."""
        measurements, budget_s = self.measurements, self._budget_s * TIMESTAMP_BUDGET_FRACTION
        length = min(TIMESTAMP_PROMPT_TOKENS, self._max_prompt_tokens)
        cold_count = TIMESTAMP_REQUEST_COUNT + (
            1 if measurements.has_prefix_caching else TIMESTAMP_REQUEST_COUNT
        )
        while (
            length > PREFIX_LENGTHS[1]
            and cold_count * self.measurements.estimate_cold_ttft_s(length) > budget_s
        ):
            length -= 50
        self._on_progress(f"Prompt of {length:,} tokens, with a timestamp in front and at the end")
        prompt, now = generate_nonce() + self.text_generator.generate_text(length), datetime.now(UTC)
        timestamps = [
            f"It is {now + timedelta(seconds=offset_s):%Y-%m-%d %H:%M:%S}.\n"
            for offset_s in range(TIMESTAMP_REQUEST_COUNT)
        ]
        measurements.leading_timestamp = [await self._time_completion(line + prompt) for line in timestamps]
        measurements.trailing_timestamp = [await self._time_completion(prompt + line) for line in timestamps]

    async def _measure_prefix(self, length: int, budget_s: float) -> str:
        """Records the median of the repetitions that fit in `budget_s`. Returns a prompt that is now warm."""
        cold_timings, warm_timings, deadline = [], [], time.monotonic() + budget_s
        for _ in range(MAX_REPETITIONS):
            prefix = generate_nonce() + self.text_generator.generate_text(length - NONCE_TOKENS)
            cold_timings.append(await self._time_completion(prefix + "Why?"))
            warm_timings.append(await self._time_completion(prefix + "How?"))
            if time.monotonic() + cold_timings[-1].latency_s + warm_timings[-1].latency_s > deadline:
                break
        self.measurements.prefixes.append(
            PrefixTiming(get_median_timing(cold_timings), get_median_timing(warm_timings))
        )
        if length >= PREFIX_LENGTHS[2]:
            self.text_generator.bytes_per_token = len(prefix) / cold_timings[-1].prompt_tokens
        return prefix + "How?"

    async def _measure_decode(self, prompt: str) -> None:
        """Derives TPOT from the latency that DECODE_TOKENS more output tokens add."""
        deadline = time.monotonic() + self._budget_s * DECODE_BUDGET_FRACTION
        tpots_s: list[float] = []
        while len(tpots_s) < MAX_REPETITIONS and (not tpots_s or time.monotonic() < deadline):
            short = await self._time_completion(prompt)
            long = await self._time_completion(prompt, 1 + DECODE_TOKENS)
            tpots_s.append((long.latency_s - short.latency_s) / max(1, long.output_tokens - 1))
        self.measurements.decodes.append(DecodeTiming(long.prompt_tokens, median(tpots_s)))

    async def _time_completion(self, prompt: str, output_tokens: int = 1) -> CompletionTiming:
        return await self._client.time_completion(self.measurements.model, prompt, output_tokens)
