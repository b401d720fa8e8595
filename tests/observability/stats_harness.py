"""The scheduler and the request statistics in one process with no sockets, for tests of many prompts."""

import json

from prefix_router.observability.prefix_divergence.detector import DivergenceDetector
from prefix_router.observability.request_stats import RequestStats
from prefix_router.protocol.api import Api, Usage
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.protocol.routes import Route
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.events import EventBus, RequestFinished
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import Scheduler

APIS = (Api.CHAT, Api.MESSAGES, Api.RESPONSES, Api.COMPLETIONS)


def build_body(api, system, turns, tools=(), model="m"):
    """`turns` alternate between the user and the assistant."""
    roles = [("user", "assistant")[index % 2] for index in range(len(turns))]
    pairs = list(zip(roles, turns, strict=True))
    if api is Api.COMPLETIONS:
        lines = [*map(json.dumps, tools), system, *(f"{role}: {text}" for role, text in pairs), "assistant:"]
        return {"model": model, "prompt": "\n".join(lines)}
    body = {"model": model} | ({"tools": list(tools)} if tools else {})
    messages = [{"role": role, "content": text} for role, text in pairs]
    if api is Api.CHAT:
        return body | {"messages": [{"role": "system", "content": system}, *messages]}
    if api is Api.RESPONSES:
        return body | {"instructions": system, "input": messages}
    blocks = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in pairs]
    return body | {"system": [{"type": "text", "text": system}], "messages": blocks}


class StatsHarness:
    def __init__(self, policy="prefix", replicas="ab", interval_s=0.2, cache_tokens=10**6):
        self.now, self.interval_s, self.events = 1.0, interval_s, EventBus()
        self.scheduler = Scheduler(POLICIES[policy](), 0, self.events)
        self.registry = self.scheduler.registry
        self.registry.set_replicas(dict.fromkeys(replicas, 1))
        for name in replicas:
            self.registry.set_metrics(
                name, EngineMetrics(cache_tokens=cache_tokens, block_tokens=16), self.now
            )
        self.detector = DivergenceDetector()
        self.stats = RequestStats(self.registry, self.detector, self.events)

    def send_request(
        self, body, api=Api.CHAT, cached_fraction=None, tenant="", flush=True, bytes_per_token=4
    ):
        """Returns the finished attempt. Its usage reports `cached_fraction` of the prompt as cached."""
        self.now = now = self.now + self.interval_s
        request = Request(parse_prompt(api, json.dumps(body).encode(), tenant), now, tenant=tenant)
        attempt = self.scheduler.add_request(request, now)
        tokens = max(1, request.prompt_bytes // bytes_per_token)
        usage = Usage(tokens, None if cached_fraction is None else int(cached_fraction * tokens), 0)
        self.scheduler.finish_attempt(attempt, Outcome.SUCCEEDED, now, usage)
        self.events.publish(RequestFinished("", Route("/"), tenant, 200, now, now, request, attempt))
        if flush:
            self.flush()
        return attempt

    def flush(self):
        while self.detector.process_next_sample(self.now):
            pass
        self.stats.flush()

    @property
    def uncached_tokens(self):
        return {cause: tokens for cause, tokens in self.stats.traffic.uncached_tokens.items() if tokens}
