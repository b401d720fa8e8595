"""Streams multi-turn conversations, and measures the time to first token (TTFT).

    locust -f loadtests/locustfile.py --host http://127.0.0.1:8080

A stream's headers arrive before prefill, so the time to the headers is not reported. The row "first token" is
the time to the first event that contains text, and "whole reply" is the end-to-end latency.
"""

import itertools
import json
import random
import time
from collections.abc import Iterator
from typing import Any

import gevent
import requests
from locust import User, events, task
from locust.argument_parser import LocustArgumentParser
from locust.exception import StopUser

from prefix_router.simulation.synthetic_text import generate_prose

READ_TIMEOUT_S = 300

type Messages = list[dict[str, str]]

_started_counter = itertools.count()
_finished_counter = itertools.count(1)


class InvalidResponseError(Exception):
    pass


def add_options(parser: LocustArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="", help="Omitted from requests when empty")
    add("--api-key", default="", is_secret=True)
    add("--conversations", type=int, default=0, help="Stop after this many; 0 is unlimited")
    add("--turns", type=int, default=8)
    add("--system-prompts", type=int, default=1)
    add("--system-bytes", type=int, default=4000)
    add("--message-bytes", type=int, default=1200)
    add("--reply-tokens", type=int, default=32)
    add("--pause", type=float, default=1.0, help="Mean seconds between turns")
    add("--cache-salt", default="", help="A new value prevents hits on earlier runs")
    add("--transcript", default="", include_in_web_ui=False, help="Append each turn to this JSONL file")


events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]


class ChatUser(User):
    def on_start(self) -> None:
        assert self.environment.parsed_options is not None
        self.options = self.environment.parsed_options
        self.session = requests.Session()
        if self.options.api_key:
            self.session.headers["Authorization"] = f"Bearer {self.options.api_key}"

    def on_stop(self) -> None:
        self.session.close()

    @task
    def run_conversation(self) -> None:
        index = next(_started_counter)
        max_conversations, runner = self.options.conversations, self.environment.runner
        if max_conversations and index >= max_conversations:
            raise StopUser
        try:
            self._send_turns(f"{runner.worker_index} {index}")
        finally:
            if next(_finished_counter) == max_conversations:
                gevent.spawn(runner.quit)

    def _send_turns(self, seed: str) -> None:
        options, rng = self.options, random.Random(seed)
        system_prompt = generate_prose(
            f"system {rng.randrange(options.system_prompts)}", options.system_bytes
        )
        messages = [{"role": "system", "content": system_prompt}]
        for turn_index in range(options.turns):
            time.sleep(rng.uniform(0, 2 * options.pause))
            messages.append(
                {"role": "user", "content": generate_prose(f"{seed} {turn_index}", options.message_bytes)}
            )
            try:
                messages.append({"role": "assistant", "content": self._send_turn(messages)})
            except (requests.RequestException, InvalidResponseError) as error:
                self._report_latency("whole reply", None, error)
                self._write_transcript({"error": str(error)})
                return

    def _send_turn(self, messages: Messages) -> str:
        sent_at, ttft_s, output_text = time.perf_counter(), 0.0, ""
        url, body = f"{self.host}/v1/chat/completions", self._build_request_body(messages)
        with self.session.post(url, json=body, stream=True, timeout=READ_TIMEOUT_S) as response:
            for text in _iter_text_deltas(response):
                if not output_text:
                    ttft_s = time.perf_counter() - sent_at
                    self._report_latency("first token", ttft_s)
                output_text += text
        if not output_text:
            raise InvalidResponseError("the response had no text")
        self._report_latency("whole reply", time.perf_counter() - sent_at)
        replica = response.headers.get("X-Router-Replica")
        self._write_transcript(
            {"messages": messages, "reply": output_text, "first_token_s": ttft_s, "replica": replica}
        )
        return output_text

    def _build_request_body(self, messages: Messages) -> dict[str, Any]:
        options = self.options
        optional_fields = {"model": options.model, "cache_salt": options.cache_salt}
        return {
            **{name: value for name, value in optional_fields.items() if value},
            "messages": messages,
            "max_tokens": options.reply_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
        }

    def _report_latency(self, name: str, latency_s: float | None, error: Exception | None = None) -> None:
        latency_ms = None if latency_s is None else latency_s * 1000
        self.environment.events.request.fire(
            request_type="chat", name=name, response_time=latency_ms, response_length=0, exception=error
        )

    def _write_transcript(self, turn: dict[str, Any]) -> None:
        if self.options.transcript:
            with open(self.options.transcript, "a") as transcript:
                print(json.dumps(turn), file=transcript)


def _iter_text_deltas(response: requests.Response) -> Iterator[str]:
    if not response.ok:
        raise InvalidResponseError(f"status {response.status_code}: {response.text[:200]}")
    is_done = False
    for line in response.iter_lines():
        is_done = is_done or line == b"data: [DONE]"
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise InvalidResponseError(f"error in the stream: {event['error']}")
        for choice in event["choices"]:
            delta = choice["delta"]
            if text := delta.get("content") or delta.get("reasoning"):
                yield text
    if not is_done:
        raise InvalidResponseError("the stream ended before [DONE]")
