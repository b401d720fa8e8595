"""Tool calls and images through the openai and anthropic SDKs, with simulated or real replicas.

Real replicas need `--enable-auto-tool-choice --tool-call-parser hermes` for tools, and a vision model for
images. A simulated replica returns text where a real one returns a tool call.
"""

import base64
import io
import secrets

import pytest
from PIL import Image

from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.sdks import (
    REPLICA_HEADER,
    Turn,
    assert_continues,
    extract_anthropic_usage,
    extract_openai_usage,
)

CITY_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER_QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
OUTPUT_TOKENS = 32


class OpenAIAdapter:
    tools = ({"type": "function", "function": {"name": "weather", "parameters": CITY_SCHEMA}},)
    forced_tool_choice = {"type": "function", "function": {"name": "weather"}}  # noqa: RUF012
    tool_call_messages = (
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [
                {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
            ],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
    )

    @staticmethod
    def build_image_part(data):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    @staticmethod
    def send_turn(client, system, messages, **fields):
        with client.openai.chat.completions.with_streaming_response.create(
            model=client.model,
            messages=[{"role": "system", "content": system}, *messages],
            max_completion_tokens=OUTPUT_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            **fields,
        ) as response:
            *chunks, usage_chunk = response.parse()
        deltas = [chunk.choices[0].delta for chunk in chunks]
        calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
        text_parts = [delta.content for delta in deltas] + [
            text for call in calls for text in (call.name, call.arguments)
        ]
        return Turn(
            "".join(filter(None, text_parts)),
            *extract_openai_usage(usage_chunk.usage),
            response.headers.get(REPLICA_HEADER),
        )


class AnthropicAdapter:
    tools = ({"name": "weather", "input_schema": CITY_SCHEMA},)
    forced_tool_choice = {"type": "tool", "name": "weather"}  # noqa: RUF012
    tool_call_messages = (
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Snow"}]},
    )

    @staticmethod
    def build_image_part(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    @staticmethod
    def send_turn(client, system, messages, **fields):
        with client.anthropic.messages.stream(
            model=client.model, system=system, messages=messages, max_tokens=OUTPUT_TOKENS, **fields
        ) as stream:
            message = stream.get_final_message()
        text_parts = [
            block.text if block.type == "text" else f"{block.name}{block.input}" for block in message.content
        ]
        return Turn(
            "".join(text_parts),
            *extract_anthropic_usage(message.usage),
            stream.response.headers.get(REPLICA_HEADER),
        )


@pytest.fixture(params=[OpenAIAdapter, AnthropicAdapter])
def sdk(request):
    return request.param


@pytest.fixture
def send_and_compare(sdk, replica_urls, router, create_client):
    """Return a function that sends a turn directly and through the router, and asserts equal responses."""
    system, direct, routed = (
        generate_prose(secrets.token_hex(), 1200),
        create_client(replica_urls[0]),
        create_client(router.url),
    )

    def send_and_compare(messages, **fields):
        salted = {"temperature": 0, "cache_salt": "direct"}
        expected = sdk.send_turn(direct, system, messages, extra_body=salted, **fields)
        turn = sdk.send_turn(routed, system, messages, extra_body={"temperature": 0}, **fields)
        print(turn)
        assert turn.text == expected.text != ""
        return turn

    return send_and_compare


def encode_png(color):
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64), color).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def test_tool_result_hits_the_cache_of_its_tool_call(sdk, send_and_compare):
    first = send_and_compare([WEATHER_QUESTION], tools=sdk.tools, tool_choice=sdk.forced_tool_choice)
    second = send_and_compare([WEATHER_QUESTION, *sdk.tool_call_messages], tools=sdk.tools)

    assert_continues(first, second)


def test_follow_up_about_an_image_hits_the_cache_of_that_image(sdk, send_and_compare):
    image_message = {
        "role": "user",
        "content": [sdk.build_image_part(encode_png("red")), {"type": "text", "text": "What colour?"}],
    }
    follow_up = [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "Is it dark?"}]

    first = send_and_compare([image_message])
    second = send_and_compare([image_message, *follow_up])

    assert_continues(first, second)
