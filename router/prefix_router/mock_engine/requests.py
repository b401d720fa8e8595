"""The schemas of request bodies, and the tokenization of their prompts."""

from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from prefix_router.mock_engine import fake_model
from prefix_router.mock_engine.fake_model import Content, Message

TokenLimit = Annotated[int, Meta(ge=1)]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Messages = Annotated[list[Message], Meta(min_length=1)]
# Text, token IDs, or a batch of either.
Prompts = str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
ChoiceCount = Annotated[int, Meta(ge=1, le=128)]


class ApiRequest(Struct, kw_only=True):
    model: str | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    stream: bool | None = False
    session_id: str | None = None
    vllm_xargs: dict[str, Any] | None = None

    def tokenize_prompts(self) -> list[bytes]:
        raise NotImplementedError

    def get_output_token_limit(self) -> int | None:
        return None


class StreamOptions(Struct):
    include_usage: bool | None = False


class SamplingRequest(ApiRequest, kw_only=True):
    max_tokens: TokenLimit | None = None
    n: ChoiceCount | None = None
    stream_options: StreamOptions | None = None

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("Stream options can only be defined when `stream=True`.")


class ChatRequest(SamplingRequest, kw_only=True):
    messages: Messages
    tools: list[Any] | None = None
    max_completion_tokens: TokenLimit | None = None

    def tokenize_prompts(self) -> list[bytes]:
        return [fake_model.apply_chat_template(self.messages, self.tools)]

    def get_output_token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionRequest(SamplingRequest, kw_only=True):
    prompt: Prompts

    def tokenize_prompts(self) -> list[bytes]:
        return _tokenize_batch(self.prompt)

    def get_output_token_limit(self) -> int | None:
        return self.max_tokens or 16


class CountTokensRequest(ApiRequest, kw_only=True):
    messages: Messages
    system: Content = None
    tools: list[Any] | None = None

    def tokenize_prompts(self) -> list[bytes]:
        system = self.system
        if isinstance(system, list):
            system = [
                block
                for block in system
                if not str(block.get("text")).startswith("x-anthropic-billing-header")
            ]
        return [fake_model.apply_chat_template([*_build_system_messages(system), *self.messages], self.tools)]


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: TokenLimit

    def get_output_token_limit(self) -> int | None:
        return self.max_tokens


class ResponsesRequest(ApiRequest, kw_only=True):
    input: str | list[Message]
    instructions: str | None = None
    tools: list[Any] | None = None
    max_output_tokens: TokenLimit | None = None
    previous_response_id: str | None = None
    request_id: str | None = None
    store: bool | None = True
    background: bool | None = False

    def get_input_messages(self) -> list[Message]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def tokenize_prompts(self) -> list[bytes]:
        return [
            fake_model.apply_chat_template(
                [*_build_system_messages(self.instructions), *self.get_input_messages()], self.tools
            )
        ]

    def get_output_token_limit(self) -> int | None:
        return self.max_output_tokens


class EmbeddingRequest(ApiRequest, kw_only=True):
    input: Prompts
    encoding_format: str | None = None

    def tokenize_prompts(self) -> list[bytes]:
        return _tokenize_batch(self.input)

    def get_output_token_limit(self) -> int | None:
        return 1


class TokenizeRequest(ApiRequest, kw_only=True):
    prompt: str = ""
    messages: Messages | None = None
    tools: list[Any] | None = None

    def tokenize_prompts(self) -> list[bytes]:
        return [
            fake_model.apply_chat_template(self.messages, self.tools)
            if self.messages
            else fake_model.tokenize(self.prompt)
        ]


class DetokenizeRequest(ApiRequest, kw_only=True):
    tokens: list[TokenId]


def _build_system_messages(content: Content) -> list[Message]:
    return [{"role": "system", "content": content}] if content else []


def _tokenize_batch(prompts: Prompts) -> list[bytes]:
    if isinstance(prompts, str):
        return [fake_model.tokenize(prompts)]
    if isinstance(prompts[0], int):
        return [fake_model.pack_token_ids(convert(prompts, list[int]))]
    batch = convert(prompts, list[str | list[int]])
    return [
        fake_model.tokenize(prompt) if isinstance(prompt, str) else fake_model.pack_token_ids(prompt)
        for prompt in batch
    ]
