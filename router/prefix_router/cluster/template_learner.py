"""Learns each model's chat template from one of its replicas, in the background.

Routers share block hashes, so they must learn the same template. Each probes the model's first reachable
replica by name, and probes again when that replica restarts, lists other models or is no longer the first.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched, count
from operator import attrgetter

import aiohttp

from prefix_router.cluster import probes
from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.health import State
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol import template_probes
from prefix_router.protocol.chat_template import UNKNOWN_TEMPLATE, ChatTemplate, ServedModels
from prefix_router.protocol.model_list import Models
from prefix_router.protocol.served_models import build_served_models, fingerprint_models
from prefix_router.protocol.template_probes import BASELINE, Body, parse_tokens

MIN_RETRY_INTERVAL_S = 1.0
MAX_RETRY_INTERVAL_S = 300.0
PROBE_TIMEOUT_S = 10.0
MAX_CONCURRENT_PROBES = 4  # For each model.
MAX_RESPONSE_BYTES = 128 << 10  # A probe has some hundreds of tokens.

log = logging.getLogger(__name__)


class InconclusiveProbeError(Exception):
    """The replica was unavailable, or its rendering changed between two probes."""


@dataclass
class _ModelState:
    endpoints: list[Endpoint] = field(default_factory=list)  # The reachable ones, sorted by name.
    source: object = None  # Identifies the first endpoint and its models when `task` was started.
    task: asyncio.Task[None] | None = None
    first_attempt_done: asyncio.Event = field(default_factory=asyncio.Event)


class TemplateLearner:
    """`served_models` is replaced, never mutated. A template stays in use until another has been learned."""

    def __init__(self, session: aiohttp.ClientSession, task_group: asyncio.TaskGroup) -> None:
        self.served_models: ServedModels = {}
        self._session = session
        self._task_group = task_group
        self._states: dict[str, _ModelState] = {}  # By base model, like `_templates`.
        self._templates: dict[str, ChatTemplate] = {}
        self._model_lists: dict[str, Models] = {}  # By fingerprint.
        self._is_started = False

    async def start_learning(self, timeout_s: float) -> None:
        """Call it once every replica has been polled. Waits for each model's first attempt."""
        self._is_started = True
        self._update_tasks()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for state in [state for state in self._states.values() if state.task]:
                    await state.first_attempt_done.wait()

    def set_endpoints(self, endpoints: Iterable[Endpoint]) -> None:
        by_model: defaultdict[str, list[Endpoint]] = defaultdict(list)
        model_lists = {}
        for endpoint in endpoints:
            if models := endpoint.models:
                by_model[models[0]["id"]].append(endpoint)
                model_lists[endpoint.models_fingerprint] = models
        for model in self._states.keys() - by_model.keys():
            if task := self._states.pop(model).task:
                task.cancel()
            self._templates.pop(model, None)
        for model, members in by_model.items():
            reachable = [endpoint for endpoint in members if endpoint.health.state is not State.DOWN]
            state = self._states.setdefault(model, _ModelState())
            state.endpoints = sorted(reachable, key=attrgetter("config.name"))
        if model_lists.keys() != self._model_lists.keys():
            self._model_lists = model_lists
            self._rebuild_served_models()
        self._update_tasks()

    def record_restart(self, endpoint: Endpoint) -> None:
        for state in self._states.values():
            if endpoint in state.endpoints[:1]:
                state.source = None
        self._update_tasks()

    def _update_tasks(self) -> None:
        for model, state in self._states.items():
            source = _identify_source(state.endpoints[0]) if state.endpoints else None
            if self._is_started and source != state.source:
                if state.task:
                    state.task.cancel()
                state.source, state.task = source, None
                if source:
                    state.task = self._task_group.create_task(self._learn_with_retries(model, state))

    async def _learn_with_retries(self, model: str, state: _ModelState) -> None:
        """Each retry goes to the next replica."""
        retry_interval_s = MIN_RETRY_INTERVAL_S
        for attempt_index in count():
            replica = state.endpoints[attempt_index % len(state.endpoints)].config
            try:
                self._set_template(model, await probe_template(self._session, replica, model))
                return
            except InconclusiveProbeError as error:
                log.debug("Chat template of %r: %s", model, error)
            finally:
                state.first_attempt_done.set()
            await asyncio.sleep(retry_interval_s)
            retry_interval_s = min(2 * retry_interval_s, MAX_RETRY_INTERVAL_S)

    def _set_template(self, model: str, template: ChatTemplate) -> None:
        if template != self._templates.get(model, UNKNOWN_TEMPLATE):
            log.info("Chat template of %r: %s", model, template.describe_rules())
            self._templates[model] = template
            self._rebuild_served_models()

    def _rebuild_served_models(self) -> None:
        self.served_models = build_served_models(self._model_lists.values(), self._templates)


async def probe_template(session: aiohttp.ClientSession, replica: ReplicaConfig, model: str) -> ChatTemplate:
    """Returns UNKNOWN_TEMPLATE if the replica cannot tokenize the probes. Raises InconclusiveProbeError."""

    async def post_probe(body: Body, path: str = "/tokenize") -> probes.ProbeResponse:
        return await probes.fetch(
            session, replica, path, body | {"model": model}, PROBE_TIMEOUT_S, MAX_RESPONSE_BYTES
        )

    bodies = template_probes.build_template_probes()
    baseline_body = bodies.pop(BASELINE)
    baseline = parse_tokens(_read_body(await post_probe(baseline_body)))
    if baseline is None:
        return UNKNOWN_TEMPLATE
    tokens: dict[template_probes.ProbeKey, template_probes.Tokens] = {BASELINE: baseline}
    for keys in batched(bodies, MAX_CONCURRENT_PROBES, strict=False):
        responses = await asyncio.gather(*[post_probe(bodies[key]) for key in keys])
        for key, response in zip(keys, responses, strict=True):
            if variant := parse_tokens(_read_body(response, is_variant=True)):
                tokens[key] = variant
    count_bodies = [
        _read_body(await post_probe(body, "/v1/messages/count_tokens"), is_variant=True)
        for body in map(template_probes.build_tool_choice_probe, ("auto", "none"))
    ]
    # Some templates render the date, so the variants after midnight would all differ from the baseline.
    if parse_tokens(_read_body(await post_probe(baseline_body))) != baseline:
        raise InconclusiveProbeError("two equal /tokenize requests gave different tokens")
    excludes_tools = template_probes.are_tools_excluded(*count_bodies)
    return template_probes.infer_template(tokens, excludes_tools) or UNKNOWN_TEMPLATE


def _read_body(response: probes.ProbeResponse, is_variant: bool = False) -> bytes:
    """Empty if the probe was rejected. For a variant, that includes a 500 from an error in the template."""
    if response.is_transient_failure and not (is_variant and response.status == 500):
        raise InconclusiveProbeError(response.error or f"a probe returned status {response.status}")
    return response.body if response.status == 200 else b""


def _identify_source(endpoint: Endpoint) -> object:
    """Adapters are left out, since loading one does not change the template."""
    base_models = [model for model in endpoint.models or () if not model.get("parent")]
    return endpoint, endpoint.config.api_key, fingerprint_models(base_models)
