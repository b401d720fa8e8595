"""The fixed requests behind the golden files. Any change here invalidates those files."""

import hashlib
from dataclasses import dataclass, field

from tests.support.http_client import post

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"

REPLICA_NAMES = ("a", "b", "c")
TENANT = "acme"
OTHER_TENANT = "zen"
API_KEYS = {None: "shared-key", TENANT: "acme-key", OTHER_TENANT: "zen-key"}
AUTH_CONFIG = {
    "api_keys": [API_KEYS[None]],
    "tenants": {tenant: {"api_keys": [API_KEYS[tenant]]} for tenant in (TENANT, OTHER_TENANT)},
    "salt_secret": "golden-salt-secret-0123456789",
}

_IMAGE_DATA = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
_IMAGE_URL = f"data:image/png;base64,{_IMAGE_DATA}"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
_FUNCTION = {"name": "get_weather", "description": "Météo", "parameters": _PARAMETERS}


def generate_text(seed, length=2000):
    """`length` characters that depend only on `seed`."""
    return hashlib.shake_128(seed.encode()).digest(length).hex(" ", 3)[:length]


def build_chat_body(model, text, **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


def send_request(router, path, body, tenant=None, headers=None):
    return post(router.url + path, body, {"Authorization": f"Bearer {API_KEYS[tenant]}", **(headers or {})})


@dataclass(frozen=True)
class RequestCase:
    name: str
    path: str
    tenant: str | None
    body: dict
    follow_up_body: dict
    follow_up_reason: str  # The X-Router-Reason from a router that knows where `body` was sent.
    headers: dict = field(default_factory=dict)

    def send(self, router, body):
        return send_request(router, self.path, body, self.tenant, {"X-Request-Id": self.name, **self.headers})


def _build_text_body(path, text):
    system, user = text[:1000], {"role": "user", "content": text[1000:] + ' "é☃"\n'}
    return {
        CHAT: {"messages": [{"role": "system", "content": system}, user]},
        COMPLETIONS: {"prompt": text},
        MESSAGES: {"system": system, "messages": [user], "max_tokens": 8},
        RESPONSES: {"instructions": system, "input": [user]},
    }[path]


def _build_tools_and_image_body(path, text):
    """The text comes last, so that the block hashes cover the tools, the tool call and the image."""
    function_call = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    last_message = {"role": "user", "content": text}
    if path == CHAT:
        image = {"type": "image_url", "image_url": {"url": _IMAGE_URL}}
        tool_call = {"id": "call_1", "type": "function", "function": function_call}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Where?"}, image]},
            {"role": "assistant", "content": None, "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        ]
        return {"tools": [{"type": "function", "function": _FUNCTION}], "messages": [*messages, last_message]}
    if path == MESSAGES:
        image = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": _IMAGE_DATA},
        }
        tool_use = {"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {"city": "Oslo"}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Where?"}, image]},
            {"role": "assistant", "content": [tool_use]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "Rain"}],
            },
        ]
        tools = [{"name": "get_weather", "input_schema": _PARAMETERS}]
        return {"tools": tools, "messages": [*messages, last_message], "max_tokens": 8}
    image = {"type": "input_image", "image_url": _IMAGE_URL}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}, image]},
        {"type": "function_call", "call_id": "call_1", **function_call},
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
    ]
    return {"tools": [{"type": "function", **_FUNCTION}], "input": [*items, last_message]}


def _append_turn(body):
    if "prompt" in body:
        return body | {"prompt": body["prompt"] + " Continue."}
    key = "input" if "input" in body else "messages"
    turn = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Continue."}]
    return body | {key: body[key] + turn}


def _build_cases():
    cases = []

    def add_case(name, path, tenant, body, follow_up_body=None, reason="prefix", headers=None):
        model = {"model": f"model-{REPLICA_NAMES[len(cases) % len(REPLICA_NAMES)]}"}
        follow_up_body = model | (follow_up_body or _append_turn(body))
        if path == RESPONSES:  # A fixed response ID makes the pin reproducible.
            body = body | {"request_id": f"resp_{name}"}
        cases.append(RequestCase(name, path, tenant, model | body, follow_up_body, reason, headers or {}))

    for tenant in None, TENANT:
        prefix = tenant or "shared"
        for path in CHAT, COMPLETIONS, MESSAGES, RESPONSES:
            name = f"{prefix}-{path.split('/')[2]}"
            add_case(name, path, tenant, _build_text_body(path, generate_text(name)))
            if path != COMPLETIONS:
                name += "-tools-image"
                add_case(name, path, tenant, _build_tools_and_image_body(path, generate_text(name)))

        name = f"{prefix}-client-salt"
        add_case(name, CHAT, tenant, _build_text_body(CHAT, generate_text(name)) | {"cache_salt": "client"})

        # The remaining follow-ups share no prefix with their first request.
        name = f"{prefix}-conversation-header"
        bodies = [_build_text_body(CHAT, generate_text(f"{name}-{turn}")) for turn in range(2)]
        add_case(name, CHAT, tenant, *bodies, "conversation", {"X-Session-Id": "session-1"})

        name = f"{prefix}-conversation-field"
        fields = {"prompt_cache_key": "session-2"}
        bodies = [_build_text_body(RESPONSES, generate_text(f"{name}-{turn}")) | fields for turn in range(2)]
        add_case(name, RESPONSES, tenant, *bodies, "conversation")

        name = f"{prefix}-stored-response"
        body = {"input": generate_text(name)}
        follow_up_body = {"input": "Continue.", "previous_response_id": f"resp_{name}"}
        add_case(name, RESPONSES, tenant, body, follow_up_body, "pinned")

    # Blocks get wider as a prompt grows.
    add_case("long-prompt", CHAT, None, _build_text_body(CHAT, generate_text("long-prompt", 300_000)))
    token_ids = list(range(1000, 1600))
    add_case("token-ids", COMPLETIONS, None, {"prompt": token_ids}, {"prompt": [*token_ids, 7]})
    return cases


REQUEST_CASES = _build_cases()
