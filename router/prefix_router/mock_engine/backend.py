"""Validates a request as vLLM does, and submits its sequences to the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prefix_router.mock_engine import errors, fake_model
from prefix_router.mock_engine.async_engine import AsyncEngine
from prefix_router.mock_engine.generation import Choice, Generation
from prefix_router.mock_engine.kv_events import EventContext, EventSequence
from prefix_router.mock_engine.requests import ApiRequest
from prefix_router.simulation.engine import Sequence
from prefix_router.simulation.profile import EngineProfile

if TYPE_CHECKING:
    from prefix_router.mock_engine.event_publisher import KvEventPublisher

DEFAULT_OUTPUT_TOKENS = 64  # The output length when the request sets no token limit.
MAX_SALT_LENGTH = 128
FORBIDDEN_SALT_CHARS = frozenset("@/\\\0")


@dataclass(frozen=True)
class ReplicaSettings:
    profile: EngineProfile = field(default_factory=EngineProfile)
    model: str = "simulated"
    adapters: tuple[str, ...] = ()
    max_model_len: int = 131_072
    max_queued: int | None = None
    api_key: str | None = None
    kv_events: bool = False


class Backend:
    def __init__(self, settings: ReplicaSettings, publisher: KvEventPublisher | None = None) -> None:
        self.settings = settings
        self.engine = AsyncEngine(settings.profile, publisher)
        self.context_tokens = min(settings.max_model_len, self.engine.max_tokens)

    def resolve_model(self, request: ApiRequest) -> str:
        """Returns the requested model or adapter name. Raises ApiError (404) if it is not served."""
        model = request.model or self.settings.model
        if model != self.settings.model and model not in self.settings.adapters:
            raise errors.UnknownModelError(model)
        return model

    def start_generation(self, request: ApiRequest, choices_per_prompt: int = 1) -> Generation:
        model, salt, profile = self.resolve_model(request), request.cache_salt, self.settings.profile
        if salt and (len(salt) > MAX_SALT_LENGTH or not FORBIDDEN_SALT_CHARS.isdisjoint(salt)):
            raise errors.InvalidSaltError(MAX_SALT_LENGTH)
        token_limit = request.get_output_token_limit()
        context = self._create_event_context(request, model) if self.settings.kv_events else None
        choices = [
            self._create_choice(prompt, token_limit, model, salt, context)
            for prompt in request.tokenize_prompts()
            for _ in range(choices_per_prompt)
        ]
        if self.settings.max_queued is not None and self.engine.in_flight >= self.settings.max_queued:
            raise errors.QueueFullError
        generation = Generation(
            choices,
            choices_per_prompt,
            has_token_limit=token_limit is not None,
            is_streaming=bool(request.stream),
            block_tokens=profile.block_tokens if profile.prefix_caching else 0,
        )
        self.engine.add_generation(generation)
        return generation

    @contextmanager
    def abort_on_exit(self, generation: Generation) -> Iterator[Generation]:
        """Aborts `generation` if it is unfinished when the block exits, such as on a client disconnect."""
        try:
            yield generation
        finally:
            self.engine.abort_generation(generation)

    def _create_event_context(self, request: ApiRequest, model: str) -> EventContext:
        lora_id = None if model == self.settings.model else self.settings.adapters.index(model) + 1
        reports_hits = (request.vllm_xargs or {}).get("kv_cache_report_mode") == "full"
        return EventContext(
            request.session_id, request.cache_salt, model if lora_id else None, lora_id, reports_hits
        )

    def _create_choice(
        self,
        prompt: bytes,
        token_limit: int | None,
        model: str,
        salt: str | None,
        context: EventContext | None,
    ) -> Choice:
        prompt_tokens = fake_model.count_tokens(prompt)
        if not prompt_tokens:
            raise errors.BadRequestError("The decoder prompt cannot be empty", "prompt")
        available_tokens = self.context_tokens - prompt_tokens
        if available_tokens < (token_limit or 1):
            raise errors.ContextLengthError(self.context_tokens, prompt_tokens, token_limit or 1)
        output_tokens = token_limit or min(available_tokens, DEFAULT_OUTPUT_TOKENS)
        text = fake_model.generate_text(prompt, output_tokens)
        tokens = prompt + text.encode()
        block_hashes = fake_model.hash_blocks(tokens, self.settings.profile.block_tokens, model, salt)
        if context:
            return Choice(EventSequence(block_hashes, prompt_tokens, output_tokens, context, tokens), text)
        return Choice(Sequence(block_hashes, prompt_tokens, output_tokens), text)
