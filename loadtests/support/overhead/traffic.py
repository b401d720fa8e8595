"""Generates raw HTTP requests for multi-turn conversations of a given size, on each API."""

import base64
import json
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loadtests.support.overhead.instant_replicas import MODEL

API_KEY = "benchmark"
TENANT_SETTINGS = {"tenants": {"acme": {"api_keys": [API_KEY]}}, "salt_secret": "0" * 64}
TURNS_PER_CONVERSATION = 5  # One request in five is the first turn of a conversation.
SYSTEM_PROMPT_COUNT = 4
NON_ASCII_FRACTION = 0.25  # The fraction of messages with non-ASCII punctuation, which is slower to parse.

_VOCABULARY = (
    "the of and to in is that for it with as was on be at by this have from or one had not but what all were "
    "when function value return error request cache server result which their about would these other into "
    'could time file number string "quoted" it\'s x[i] {key} 1024 done.\n\n then, so.\n'
)
_WORDS = _VOCABULARY.split(" ")
_HEAD = (
    b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: application/json\r\n"
    b"Accept-Encoding: gzip, deflate\r\nConnection: keep-alive\r\nContent-Type: application/json\r\n"
    b"User-Agent: overhead\r\nAuthorization: Bearer %b\r\n%bContent-Length: %d\r\n\r\n"
)
_TO_CHINESE = {letter: 0x4E00 + 61 * letter for letter in range(ord("a"), ord("z") + 1)}


def _encode_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _encode_chat_message(role: str, text: str) -> bytes:
    return _encode_json({"role": role, "content": text})


def _encode_chinese_message(role: str, text: str) -> bytes:
    return _encode_chat_message(role, text.replace(" ", "")[: max(len(text) // 3, 20)].translate(_TO_CHINESE))


def _encode_content_blocks(role: str, text: str) -> bytes:
    """Encode a message as a coding agent does: each assistant message calls a tool, whose result follows."""
    blocks: list[dict[str, object]] = [{"type": "text", "text": text}]
    if role == "system":
        return _encode_json(blocks)
    if role == "assistant":
        blocks.append({"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "main.py"}})
    elif role == "tool":
        role, blocks = "user", [{"type": "tool_result", "tool_use_id": "toolu_1", "content": text}]
    return _encode_json({"role": role, "content": blocks})


def _encode_text(role: str, text: str) -> bytes:
    return _encode_json(text)[1:-1]


def _encode_token_ids(role: str, text: str) -> bytes:
    return b",".join(b"%d" % (zlib.crc32(word.encode()) % 100_000) for word in text.split())


@dataclass(frozen=True)
class RequestFormat:
    """The path and body format in which one API encodes a conversation."""

    path: bytes = b"/v1/chat/completions"
    body_prefix: bytes = b'"max_tokens":256,"messages":[%b,'  # %b is the system prompt.
    body_suffix: bytes = b"]"
    encode_message: Callable[[str, str], bytes] = _encode_chat_message  # Takes the role and the text.
    separator: bytes = b","
    follow_up_role: str = "user"  # The role of the message that follows an assistant message.


CHAT = RequestFormat()
CHINESE_CHAT = RequestFormat(encode_message=_encode_chinese_message)
MESSAGES = RequestFormat(
    b"/v1/messages",
    b'"max_tokens":256,"system":%b,"messages":[',
    encode_message=_encode_content_blocks,
    follow_up_role="tool",
)
RESPONSES = RequestFormat(b"/v1/responses", b'"max_output_tokens":256,"input":[%b,')
COMPLETIONS = RequestFormat(b"/v1/completions", b'"max_tokens":256,"prompt":"%b ', b'"', _encode_text, b" ")
TOKEN_IDS = RequestFormat(
    b"/v1/completions", b'"max_tokens":256,"prompt":[%b,', encode_message=_encode_token_ids
)
EMBEDDINGS = RequestFormat(b"/v1/embeddings", b'"input":"%b ', b'"', _encode_text, b" ")


def build_image_chat_format(size_bytes: int) -> RequestFormat:
    data = base64.b64encode(random.Random(size_bytes).randbytes(size_bytes * 3 // 4)).decode()
    url = f"data:image/png;base64,{data}"
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return RequestFormat(body_suffix=b",%b]" % _encode_json(image))


class ConversationGenerator:
    """Seeded conversations whose requests average `request_bytes`, 25% of it a shared system prompt."""

    def __init__(
        self, request_bytes: int, request_format: RequestFormat = CHAT, message_bytes: int = 0
    ) -> None:
        self._random = random.Random(request_bytes)
        self._format = request_format
        message_bytes = message_bytes or min(max(request_bytes // 30, 100), 2000)
        self._mean_exchange_count = max(
            round((request_bytes * 3 / 4 - 100) / (2 * message_bytes)), TURNS_PER_CONVERSATION // 2 + 1
        )
        system_prompts = [
            self._generate_message("system", request_bytes // 4) for _ in range(SYSTEM_PROMPT_COUNT)
        ]
        self._body_prefixes = [
            b'{"model":"%b",%b' % (MODEL.encode(), request_format.body_prefix % system_prompt)
            for system_prompt in system_prompts
        ]
        roles = ("assistant", message_bytes * 3 // 2), (request_format.follow_up_role, message_bytes // 2)
        self._exchanges = [
            b"".join(request_format.separator + self._generate_message(*role) for role in roles)
            for _ in range(500)
        ]
        self._conversation_count = 0

    def generate_requests(
        self, turn_count: int = TURNS_PER_CONVERSATION, response_spec: bytes = b""
    ) -> Iterator[list[bytes]]:
        """Yield [head, body] for each turn. Each prompt extends the previous one.

        `response_spec` is sent as X-Request-Id, and selects the response of an instant replica.
        """
        self._conversation_count += 1
        index, request_format = self._conversation_count, self._format
        first_message = request_format.encode_message("user", f"Case {index} : what follows?")
        body_prefix = self._body_prefixes[index % SYSTEM_PROMPT_COUNT] + first_message
        initial_count = self._mean_exchange_count - turn_count // 2
        exchanges = self._random.choices(self._exchanges, k=initial_count + turn_count)
        closing = b',"stream":true}' if response_spec.startswith(b"stream") else b"}"
        header = b"X-Request-Id: %b\r\n" % response_spec if response_spec else b""
        for exchange_count in range(initial_count, initial_count + turn_count):
            body = b"".join([body_prefix, *exchanges[:exchange_count], request_format.body_suffix, closing])
            yield [_HEAD % (request_format.path, API_KEY.encode(), header, len(body)), body]

    def _generate_message(self, role: str, size_bytes: int) -> bytes:
        length = max(size_bytes * 95 // 100 - 30, 20)
        text = " ".join(self._random.choices(_WORDS, k=size_bytes // 3))[:length]
        if self._random.random() < NON_ASCII_FRACTION:
            text = text.replace(" but ", " \N{EM DASH} ").replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")
        return self._format.encode_message(role, text)
