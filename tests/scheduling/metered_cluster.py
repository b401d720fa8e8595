"""Schedulers on a manual clock, in front of fake engines that count tokens and are scraped every second."""

from itertools import count

import msgspec

from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.events import LoadChanged, PlacementRecorded
from tests.support.scheduler_harness import SchedulerHarness, generate_text

CACHE_TOKENS = 400_000
CONTEXT_TOKENS = 32_768
OUTPUT_TOKENS = 100
TOKEN_PREFILL_S = 2e-5


class MeteredCluster:
    """The first router scrapes the engines and receives the other routers' state. No router queues."""

    def __init__(self, replica_count=1, has_usage=False, bytes_per_token=3.0, router_count=1):
        self.harnesses = [SchedulerHarness(replica_count, max_hold_s=0) for _ in range(router_count)]
        self.harness = self.harnesses[0]
        self.registry = self.harness.registry
        self.has_usage, self.bytes_per_token = has_usage, bytes_per_token
        self.metrics = {
            name: EngineMetrics(CACHE_TOKENS, running=0, prompt_tokens=0, output_tokens=0)
            for name in self.registry.replicas
        }
        self.has_reported_bypass = False
        self.now, self._next_scrape_at = 0.0, 1.0
        self._unique_ids = count()
        self._pending_placements = []
        for name in self.metrics:
            self.registry.set_models(name, None, CONTEXT_TOKENS)
        for peer in self.harnesses[1:]:
            peer.events.subscribe(PlacementRecorded, self._pending_placements.append)
            peer.events.subscribe(LoadChanged, lambda event: self._sync_peers())
        self.scrape_engines()

    def _sync_peers(self):
        """Applies loads before placements, as `set_remote_prompts` requires."""
        loads = [peer.registry.snapshot_load(self.now) for peer in self.harnesses[1:]]
        for index, load in enumerate(loads):
            self.registry.set_remote_prompts(bytes([index]), load, self.now)
        self.registry.set_remote_loads(loads, self.now)
        while self._pending_placements:
            self.harness.scheduler.apply_remote_placement(self._pending_placements.pop(0).record, 0, self.now)

    def scrape_engines(self):
        for name, metrics in self.metrics.items():
            self.registry.set_metrics(name, msgspec.structs.replace(metrics), self.now)
            self.has_reported_bypass |= self.registry.replicas[name].bypass_detector.is_bypassed

    def advance_clock(self, seconds):
        end = self.now + seconds
        while self._next_scrape_at <= end:
            self._set_clock(self._next_scrape_at)
            self.scrape_engines()
            self._next_scrape_at += 1
        self._set_clock(end)

    def _set_clock(self, now):
        self.now = now
        for harness in self.harnesses:
            harness.now = now

    def generate_unique_text(self, size):
        return generate_text(next(self._unique_ids), size=size)

    def submit_request(self, prompt_text, router_index=0, stream=True):
        blocks = BlockHashes(prompt_text) if prompt_text else None
        return self.harnesses[router_index].submit(Prompt(blocks=blocks, stream=stream))

    def serve_requests(
        self,
        prompt_texts,
        router_index=0,
        prompt_tokens=None,
        prefill_s=None,
        decode_s=0.2,
        outcome=Outcome.SUCCEEDED,
    ):
        """Runs the requests concurrently. `prompt_tokens` overrides each prompt's token count."""
        harness = self.harnesses[router_index]
        submissions = [self.submit_request(prompt_text, router_index) for prompt_text in prompt_texts]
        for submission in submissions:
            self.metrics[submission.replica.name].running += 1
        for submission in submissions:
            size = submission.request.prompt_bytes
            uncached_tokens = (
                size - submission.attempt.reservation.match.cached_bytes
            ) / self.bytes_per_token
            self.advance_clock(prefill_s or 0.02 + TOKEN_PREFILL_S * uncached_tokens)
            self.metrics[submission.replica.name].prompt_tokens += prompt_tokens or self._count_tokens(size)
            harness.record_first_token(submission)
        self.advance_clock(decode_s)
        for submission in submissions:
            size, metrics = submission.request.prompt_bytes, self.metrics[submission.replica.name]
            metrics.running -= 1
            metrics.output_tokens += OUTPUT_TOKENS
            usage = Usage(prompt_tokens or self._count_tokens(size), None, OUTPUT_TOKENS)
            has_usage = outcome is Outcome.SUCCEEDED and self.has_usage and size > 0
            harness.finish(submission, outcome, usage if has_usage else None, output_tokens=OUTPUT_TOKENS)
        return submissions

    def serve_conversation(self, first_turn_bytes=6000, turn_count=4):
        prompt_text, submissions = self.generate_unique_text(first_turn_bytes), []
        for _ in range(turn_count):
            submissions += self.serve_requests([prompt_text])
            prompt_text += self.generate_unique_text(640)
        return submissions

    def bypass_router(self, name, prompt_tokens, output_tokens=OUTPUT_TOKENS):
        self.metrics[name].prompt_tokens += prompt_tokens
        self.metrics[name].output_tokens += output_tokens

    def _count_tokens(self, size):
        return int(size / self.bytes_per_token)


def get_follow_up_routes(turns):
    """The distinct pairs of a reason and whether the turn stayed on the first turn's replica."""
    return {(turn.attempt.reason, turn.replica is turns[0].replica) for turn in turns[1:]}
