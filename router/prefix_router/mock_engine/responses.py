"""Formats a generation as each API's response: one JSON body, or server-sent events."""

import itertools
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from prefix_router.mock_engine.generation import Generation, TextDelta
from prefix_router.mock_engine.requests import ResponsesRequest, SamplingRequest

JsonObject = dict[str, Any]


def generate_id() -> str:
    return secrets.token_hex(8)


def _encode_event(data: JsonObject) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def _encode_named_event(name: str, **data: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), _encode_event({"type": name, **data}))


class ResponseFormatter(ABC):
    def __init__(self, response_id: str, model: str, generation: Generation) -> None:
        self.id, self.model, self.generation = response_id, model, generation
        self.created = int(time.time())

    @abstractmethod
    def build_body(self) -> JsonObject: ...

    def encode_stream_start(self) -> bytes:
        """The events that are sent before prefill."""
        return b""

    @abstractmethod
    def encode_delta(self, delta: TextDelta) -> bytes: ...

    @abstractmethod
    def encode_stream_end(self) -> bytes: ...


class CompletionFormatter(ResponseFormatter):
    body_object_type = chunk_object_type = "text_completion"

    def __init__(
        self, response_id: str, model: str, generation: Generation, request: SamplingRequest
    ) -> None:
        super().__init__(response_id, model, generation)
        self._includes_usage = bool(request.stream_options and request.stream_options.include_usage)

    def build_body(self) -> JsonObject:
        choices = [
            self._build_choice(index, self._build_content(choice.text), True)
            for index, choice in enumerate(self.generation.choices)
        ]
        return self._build_envelope(self.body_object_type, choices) | self._build_usage()

    def encode_delta(self, delta: TextDelta) -> bytes:
        return self._encode_chunk(delta.choice_index, {"text": delta.text}, delta.is_last)

    def encode_stream_end(self) -> bytes:
        usage = (
            _encode_event(self._build_envelope(self.chunk_object_type, []) | self._build_usage())
            if self._includes_usage
            else b""
        )
        return usage + b"data: [DONE]\n\n"

    def _build_content(self, text: str) -> JsonObject:
        return {"text": text}

    def _encode_chunk(self, index: int, content: JsonObject, is_last: bool) -> bytes:
        return _encode_event(
            self._build_envelope(self.chunk_object_type, [self._build_choice(index, content, is_last)])
        )

    def _build_choice(self, index: int, content: JsonObject, is_last: bool) -> JsonObject:
        finish_reason = "length" if self.generation.has_token_limit else "stop"
        return {
            "index": index,
            **content,
            "logprobs": None,
            "finish_reason": finish_reason if is_last else None,
        }

    def _build_envelope(self, object_type: str, choices: list[JsonObject]) -> JsonObject:
        return {
            "id": self.id,
            "object": object_type,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _build_usage(self) -> JsonObject:
        generation = self.generation
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
            "completion_tokens": generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        return {"usage": usage, "system_fingerprint": "simulated"}


class ChatFormatter(CompletionFormatter):
    body_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def encode_delta(self, delta: TextDelta) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        role_event = self._encode_chunk(delta.choice_index, role, False) if delta.is_first else b""
        return role_event + self._encode_chunk(
            delta.choice_index, {"delta": {"content": delta.text}}, delta.is_last
        )

    def _build_content(self, text: str) -> JsonObject:
        return {"message": {"role": "assistant", "content": text}}


class MessagesFormatter(ResponseFormatter):
    def build_body(self) -> JsonObject:
        content = [{"type": "text", "text": self.generation.choices[0].text}]
        return self._build_message(content, self._get_stop_reason(), self.generation.output_tokens)

    def encode_delta(self, delta: TextDelta) -> bytes:
        delta_event = _encode_named_event(
            "content_block_delta", delta={"type": "text_delta", "text": delta.text}, index=0
        )
        if not delta.is_first:
            return delta_event
        return (
            _encode_named_event("message_start", message=self._build_message([], None, 0))
            + _encode_named_event("content_block_start", content_block={"type": "text", "text": ""}, index=0)
            + delta_event
        )

    def encode_stream_end(self) -> bytes:
        stop = {"stop_reason": self._get_stop_reason(), "stop_sequence": None}
        return (
            _encode_named_event("content_block_stop", index=0)
            + _encode_named_event(
                "message_delta", delta=stop, usage=self._build_usage(self.generation.output_tokens)
            )
            + _encode_named_event("message_stop")
        )

    def _get_stop_reason(self) -> str:
        return "max_tokens" if self.generation.has_token_limit else "end_turn"

    def _build_message(
        self, content: list[JsonObject], stop_reason: str | None, output_tokens: int
    ) -> JsonObject:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.model,
            "stop_reason": stop_reason,
            "usage": self._build_usage(output_tokens),
        }

    def _build_usage(self, output_tokens: int) -> JsonObject:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens
            - generation.cached_tokens
            - generation.cache_write_tokens,
            "output_tokens": output_tokens,
            "cache_creation_input_tokens": generation.cache_write_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
        }


class ResponsesFormatter(ResponseFormatter):
    def __init__(
        self, response_id: str, model: str, generation: Generation, request: ResponsesRequest
    ) -> None:
        super().__init__(response_id, model, generation)
        self.request = request
        self._item_id = f"msg_{generate_id()}"
        self._content_location = {"content_index": 0, "item_id": self._item_id, "output_index": 0}
        self._sequence_numbers = itertools.count()

    @property
    def status(self) -> str:
        if self.generation.is_finished:
            return "incomplete" if self.generation.has_token_limit else "completed"
        if self.generation.is_aborted:
            return "cancelled"
        return "queued" if self.request.background else "in_progress"

    @property
    def text(self) -> str:
        return self.generation.choices[0].text

    def build_body(self) -> JsonObject:
        request, status = self.request, self.status
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "instructions": request.instructions,
            "model": self.model,
            "object": "response",
            "output": [self._build_item([self._build_part(self.text)], status)]
            if self.generation.is_finished
            else [],
            "parallel_tool_calls": True,
            "tool_choice": "auto" if request.tools else "none",
            "tools": request.tools or [],
            "background": bool(request.background),
            "max_output_tokens": request.max_output_tokens,
            "previous_response_id": request.previous_response_id,
            "status": status,
            "usage": self._build_usage() if self.generation.is_finished else None,
        }

    def encode_stream_start(self) -> bytes:
        return self._encode_status_event("created") + self._encode_status_event("in_progress")

    def encode_delta(self, delta: TextDelta) -> bytes:
        start_events = b""
        if delta.is_first:
            start_events += self._encode_response_event(
                "output_item.added", item=self._build_item([], "in_progress"), output_index=0
            )
            start_events += self._encode_response_event(
                "content_part.added", **self._content_location, part=self._build_part("")
            )
        return start_events + self._encode_response_event(
            "output_text.delta", **self._content_location, delta=delta.text, logprobs=[]
        )

    def encode_stream_end(self) -> bytes:
        part = self._build_part(self.text)
        return (
            self._encode_response_event(
                "output_text.done", **self._content_location, logprobs=[], text=self.text
            )
            + self._encode_response_event("content_part.done", **self._content_location, part=part)
            + self._encode_response_event(
                "output_item.done", item=self._build_item([part], self.status), output_index=0
            )
            + self._encode_status_event(self.status)
        )

    def _encode_status_event(self, name: str) -> bytes:
        return self._encode_response_event(name, response=self.build_body())

    def _encode_response_event(self, name: str, **data: object) -> bytes:
        """Unlike in the Messages API, `type` is the last key."""
        event_type = f"response.{name}"
        fields = {**data, "sequence_number": next(self._sequence_numbers), "type": event_type}
        return b"event: %b\n%b" % (event_type.encode(), _encode_event(fields))

    def _build_part(self, text: str) -> JsonObject:
        return {"annotations": [], "text": text, "type": "output_text"}

    def _build_item(self, content: list[JsonObject], status: str) -> JsonObject:
        return {
            "id": self._item_id,
            "content": content,
            "role": "assistant",
            "status": status,
            "type": "message",
        }

    def _build_usage(self) -> JsonObject:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": generation.cache_write_tokens,
            },
            "output_tokens": generation.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
        }
