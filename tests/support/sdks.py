"""Sends conversation turns with greedy decoding on each API, through the openai and anthropic SDKs."""

from dataclasses import dataclass

import anthropic
import openai

APIS = ("chat", "completions", "messages", "responses")
OUTPUT_TOKENS = 16
MAX_BLOCK_TOKENS = 128
REPLICA_HEADER = "X-Router-Replica"


@dataclass
class Turn:
    text: str
    prompt_tokens: int
    cached_tokens: int
    replica: str | None = None


def assert_continues(earlier, later):
    """Assert that `later` ran on the same replica, and hit all but one block of the earlier prompt."""
    assert later.replica == earlier.replica
    assert later.cached_tokens >= earlier.prompt_tokens - MAX_BLOCK_TOKENS > 0


class SdkClient:
    def __init__(self, url, model, key="unused"):
        self.model = model
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def close(self):
        self.openai.close()
        self.anthropic.close()

    def send_turn(self, api, system, messages, *, stream=False, **extra_body):
        common_fields = {
            "model": self.model,
            "stream": stream,
            "extra_body": {"temperature": 0, **extra_body},
        }
        raw_response, extract = getattr(self, f"_send_{api}")(system, messages, common_fields)
        turn = Turn(*extract(list(raw_response.parse()) if stream else raw_response.parse()))
        turn.replica = raw_response.headers.get(REPLICA_HEADER)
        return turn

    def send_conversation(self, api, system, questions, **options):
        messages, turns = [], []
        for question in questions:
            messages.append({"role": "user", "content": question})
            turns.append(self.send_turn(api, system, messages, **options))
            messages.append({"role": "assistant", "content": turns[-1].text})
        return turns

    # Each _send_<api> method returns the raw response, and a function that extracts
    # (text, prompt_tokens, cached_tokens) from the parsed response.

    def _send_chat(self, system, messages, common_fields):
        messages = [{"role": "system", "content": system}, *messages]
        create = self.openai.chat.completions.with_raw_response.create
        raw_response = create(
            messages=messages, max_completion_tokens=OUTPUT_TOKENS, **_add_stream_usage(common_fields)
        )
        if common_fields["stream"]:
            return raw_response, _build_chunk_extractor(lambda choice: choice.delta.content or "")
        return raw_response, lambda response: (
            response.choices[0].message.content,
            *extract_openai_usage(response.usage),
        )

    def _send_completions(self, system, messages, common_fields):
        prompt = (
            system
            + "".join(f"\n{message['role']}:{message['content']}" for message in messages)
            + "\nassistant:"
        )
        create = self.openai.completions.with_raw_response.create
        raw_response = create(prompt=prompt, max_tokens=OUTPUT_TOKENS, **_add_stream_usage(common_fields))
        if common_fields["stream"]:
            return raw_response, _build_chunk_extractor(lambda choice: choice.text)
        return raw_response, lambda response: (
            response.choices[0].text,
            *extract_openai_usage(response.usage),
        )

    def _send_messages(self, system, messages, common_fields):
        create = self.anthropic.messages.with_raw_response.create
        raw_response = create(system=system, messages=messages, max_tokens=OUTPUT_TOKENS, **common_fields)
        if common_fields["stream"]:
            return raw_response, _extract_message_events
        return raw_response, lambda response: (
            response.content[0].text,
            *extract_anthropic_usage(response.usage),
        )

    def _send_responses(self, system, messages, common_fields):
        create = self.openai.responses.with_raw_response.create
        raw_response = create(
            instructions=system, input=messages, max_output_tokens=OUTPUT_TOKENS, **common_fields
        )
        if common_fields["stream"]:
            return raw_response, _extract_response_events
        return raw_response, lambda response: (
            response.output_text,
            *_extract_responses_usage(response.usage),
        )


def _add_stream_usage(common_fields):
    return (
        common_fields | {"stream_options": {"include_usage": True}}
        if common_fields["stream"]
        else common_fields
    )


def _build_chunk_extractor(get_text):
    def extract(chunks):
        text = "".join(get_text(choice) for chunk in chunks for choice in chunk.choices)
        return text, *extract_openai_usage(chunks[-1].usage)

    return extract


def _extract_message_events(events):
    text = "".join(event.delta.text for event in events if event.type == "content_block_delta")
    return text, *extract_anthropic_usage(
        next(event.usage for event in events if event.type == "message_delta")
    )


def _extract_response_events(events):
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return text, *_extract_responses_usage(events[-1].response.usage)


def extract_openai_usage(usage):
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def extract_anthropic_usage(usage):
    cached_tokens = usage.cache_read_input_tokens
    return usage.input_tokens + (usage.cache_creation_input_tokens or 0) + cached_tokens, cached_tokens


def _extract_responses_usage(usage):
    return usage.input_tokens, usage.input_tokens_details.cached_tokens
