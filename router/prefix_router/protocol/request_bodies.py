"""The fields of each API's request body, and how they map to a rendered prompt.

Fields outside the prompt are untyped, since one invalid value must not hide the others.
"""

from array import array
from typing import Any

import msgspec
from msgspec import UNSET

from prefix_router.protocol.block_hashes import MAX_HASHED_BYTES
from prefix_router.protocol.chat_template import DOCUMENTS, EFFORT, RESPONSE_FORMAT, TOOL_CHOICE, ChatTemplate
from prefix_router.protocol.prompt_renderer import MAX_ITEMS, render_conversation
from prefix_router.protocol.template_options import NO_CHANGES, OptionChanges, resolve_options

# Converts a truncation limit to bytes. It is exact for token IDs, and equal in every router.
TRUNCATION_BYTES_PER_TOKEN = 4


class RenderedRequest(msgspec.Struct, gc=False):
    """The parts of a request that each API expresses differently. Values typed Any are not validated."""

    text: bytes = b""
    preamble_bytes: int = 0
    derived_conversation_id: str | None = None
    session_id: Any = None
    n: Any = None
    prompt_count: int = 1
    skips_cache_lookup: bool = False
    is_background: bool = False
    follow_up_bytes: int = 0


class CommonFields(msgspec.Struct, gc=False):
    model: Any = None
    stream: Any = None
    priority: Any = None
    session_id: Any = None
    conversation: Any = None
    prompt_cache_key: Any = None
    previous_response_id: Any = None
    chat_template: Any = None
    store: Any = None
    cache_salt: Any = UNSET
    request_id: Any = UNSET
    kv_transfer_params: Any = UNSET
    ec_transfer_params: Any = UNSET
    vllm_xargs: Any = UNSET
    bootstrap_host: Any = UNSET
    bootstrap_port: Any = UNSET
    disaggregated_params: Any = UNSET
    migration_request: Any = UNSET

    def render_request(self, template: ChatTemplate, context_tokens: int | None) -> RenderedRequest:
        return RenderedRequest()


class _ConversationBody(CommonFields, gc=False):
    tools: msgspec.Raw = msgspec.Raw()
    tool_choice: Any = None
    chat_template_kwargs: Any = None

    def _resolve_options(
        self,
        template: ChatTemplate,
        effort: Any,
        response_format: Any,
        tool_choice: Any,
        documents: Any = None,
    ) -> OptionChanges:
        if template.option_effects is None:
            return NO_CHANGES
        fields = {
            EFFORT: effort,
            DOCUMENTS: documents or None,
            RESPONSE_FORMAT: None if _get_field(response_format, "type") == "text" else response_format,
            TOOL_CHOICE: tool_choice if self.tools else None,
        }
        return resolve_options(template.option_effects, fields, self.chat_template_kwargs)


class ChatBody(_ConversationBody, gc=False):
    messages: list[dict[str, Any]] = []
    system: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    n: Any = None
    reasoning_effort: Any = None
    documents: Any = None
    response_format: Any = None
    echo: Any = None
    top_logprobs: Any = 0
    prompt_logprobs: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None

    def render_request(self, template: ChatTemplate, context_tokens: int | None) -> RenderedRequest:
        changes = NO_CHANGES
        if (
            self.chat_template_kwargs
            or self.tool_choice
            or self.reasoning_effort
            or self.response_format
            or self.documents
        ):
            changes = self._resolve_options(
                template, self.reasoning_effort, self.response_format, self.tool_choice, self.documents
            )
        text, preamble_bytes, conversation_id = render_conversation(
            self.tools, self.system, self.messages, template, changes
        )
        rendered = RenderedRequest(text, preamble_bytes, conversation_id, self.session_id, self.n)
        if self.prompt_logprobs is not None or (self.echo and self.top_logprobs is not None):
            rendered.skips_cache_lookup = True
        if self.truncate_prompt_tokens:
            max_tokens = self.max_completion_tokens or self.max_tokens
            max_bytes = _compute_max_bytes(self.truncate_prompt_tokens, context_tokens, max_tokens)
            _truncate_request(rendered, max_bytes, self.truncation_side)
        return rendered


class MessagesBody(_ConversationBody, gc=False):
    messages: list[dict[str, Any]] = []
    system: Any = None
    thinking: Any = None
    output_config: Any = None

    def render_request(self, template: ChatTemplate, context_tokens: int | None) -> RenderedRequest:
        changes = NO_CHANGES
        if self.chat_template_kwargs or self.tool_choice or self.thinking or self.output_config:
            is_disabled = _get_field(self.thinking, "type") in ("disabled", "between_tools")
            effort = "none" if is_disabled else _get_field(self.output_config, "effort")
            choice_type = _get_field(self.tool_choice, "type")
            tool_choice = {"any": "required", "tool": self.tool_choice}.get(str(choice_type), choice_type)
            changes = self._resolve_options(
                template, effort, _get_field(self.output_config, "format"), tool_choice
            )
        text, preamble_bytes, conversation_id = render_conversation(
            self.tools, self.system, self.messages, template, changes
        )
        return RenderedRequest(text, preamble_bytes, conversation_id)


class ResponsesBody(_ConversationBody, gc=False):
    input: str | list[dict[str, Any]] = []
    instructions: Any = None
    max_output_tokens: Any = None
    background: Any = None
    reasoning: Any = None
    text: Any = None
    truncation: Any = None

    def render_request(self, template: ChatTemplate, context_tokens: int | None) -> RenderedRequest:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        rendered = RenderedRequest(b"", 0, None, self.session_id)
        rendered.is_background = self.background is True
        if self.previous_response_id:  # The prompt begins with a history that only the replica has.
            new_text, _, _ = render_conversation(msgspec.Raw(), None, items)
            rendered.follow_up_bytes = min(len(new_text), MAX_HASHED_BYTES)
            return rendered
        changes = NO_CHANGES
        if self.chat_template_kwargs or self.tool_choice or self.reasoning or self.text:
            effort, response_format = _get_field(self.reasoning, "effort"), _get_field(self.text, "format")
            changes = self._resolve_options(template, effort, response_format, self.tool_choice)
        rendered.text, rendered.preamble_bytes, rendered.derived_conversation_id = render_conversation(
            self.tools, self.instructions, items, template, changes
        )
        if self.truncation == "auto":
            _truncate_request(rendered, _compute_max_bytes(-1, context_tokens, self.max_output_tokens), None)
        return rendered


class CompletionBody(CommonFields, gc=False):
    prompt: str | list[int | str | list[int]] = ""
    max_tokens: Any = None
    n: Any = None
    echo: Any = None
    logprobs: Any = None
    prompt_logprobs: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None

    def render_request(self, template: ChatTemplate, context_tokens: int | None) -> RenderedRequest:
        prompt: Any = self.prompt
        batch = prompt if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else [prompt]
        texts = [
            item.encode() if isinstance(item, str) else array("I", item).tobytes()
            for item in batch[:MAX_ITEMS]
        ]
        if self.truncate_prompt_tokens:
            max_bytes = _compute_max_bytes(self.truncate_prompt_tokens, context_tokens, self.max_tokens)
            texts = [_truncate_text(text, max_bytes, self.truncation_side) for text in texts]
        skips_lookup = self.prompt_logprobs is not None or (self.logprobs is not None and bool(self.echo))
        return RenderedRequest(b"".join(texts), 0, None, self.session_id, self.n, len(batch), skips_lookup)


def _get_field(value: object, name: str) -> Any:
    return value.get(name) if type(value) is dict else None


def _compute_max_bytes(limit_tokens: object, context_tokens: int | None, max_tokens: object) -> int | None:
    """A `limit_tokens` of -1 means the context length less the output. None if the limit is unknown."""
    if limit_tokens == -1 and context_tokens:
        limit_tokens = context_tokens - (max_tokens if type(max_tokens) is int else 0)
    return (
        limit_tokens * TRUNCATION_BYTES_PER_TOKEN if type(limit_tokens) is int and limit_tokens > 0 else None
    )


def _truncate_text(text: bytes, max_bytes: int | None, side: object) -> bytes:
    """vLLM's default for a generative model is to remove the start of the prompt."""
    if max_bytes is None:
        return text
    return text[:max_bytes] if side == "right" else text[-max_bytes:]


def _truncate_request(rendered: RenderedRequest, max_bytes: int | None, side: object) -> None:
    text = _truncate_text(rendered.text, max_bytes, side)
    if side != "right" and len(text) < len(rendered.text):
        rendered.preamble_bytes = 0
    rendered.text = text
