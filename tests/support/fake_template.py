"""A configurable chat template with a word tokenizer, and a scripted replica that serves it at /tokenize."""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from zlib import crc32

from prefix_router.protocol.template_probes import build_template_probes, infer_template
from tests.support.scripted_replica import ScriptedReplica


@dataclass
class FakeTemplate:
    preamble: tuple[str, ...] = ("system", "tools")  # Sections and option names, in the order rendered.
    reasoning: str = "current turn"  # Or "all", "none", "all with tools".
    sorts_schema_keys: bool = False
    defaults: dict = field(default_factory=dict)  # By option name.

    def tokenize_request(self, body):
        """Takes a Chat Completions body. `enable_thinking` is also rendered at the end of the prompt."""
        options = self.defaults | {
            name: body[name] for name in ("documents", "response_format") if name in body
        }
        if effort := body.get("reasoning_effort"):
            options |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        options |= body.get("chat_template_kwargs", {})
        system, *messages = body["messages"]
        tools = json.dumps(body.get("tools"), sort_keys=self.sorts_schema_keys, separators=",:")
        sections = options | {"system": system["content"], "tools": tools}
        texts = [f"{name} {sections.get(name)}" for name in self.preamble]
        keeps_all = self.reasoning == "all" or (self.reasoning == "all with tools" and "tools" in body)
        keeps_all = keeps_all or ("preserve_thinking" in self.defaults and options["preserve_thinking"])
        last_user = max(index for index, message in enumerate(messages) if message["role"] == "user")
        for index, message in enumerate(messages):
            inline_reasoning, _, content = message["content"].rpartition("</think>")
            is_kept = keeps_all or (self.reasoning != "none" and index > last_user)
            reasoning = message.get("reasoning", inline_reasoning) if is_kept else ""
            texts.append(f"{message['role']} {reasoning} {content} {message.get('tool_calls', '')}")
        texts.append(f"assistant {options.get('enable_thinking')}")
        return [crc32(word.encode()) for word in re.findall(r"\w{1,4}|[^\w\s]{1,4}", " ".join(texts))]

    def infer_rules(self):
        return infer_template(
            {key: self.tokenize_request(body) for key, body in build_template_probes().items()}
        )


class TemplateReplica(ScriptedReplica):
    def __init__(self, template, **options):
        super().__init__(**options)
        self.template = template
        self.tokenize_calls = []
        self.tokenize_status = 200
        self.excludes_tools = False  # vLLM's --exclude-tools-when-tool-choice-none.

    def route_call(self, call):
        if call.target == "/v1/models" and not self.key:
            return call.send_json({"data": [{"id": name, "root": "weights"} for name in self.models]})
        if call.target == "/v1/messages/count_tokens":
            is_excluded = self.excludes_tools and json.loads(call.body)["tool_choice"]["type"] == "none"
            return call.send_json({"input_tokens": 10 if is_excluded else 50})
        if call.target == "/tokenize":
            self.tokenize_calls.append(call)
            tokens = self.template.tokenize_request(json.loads(call.body))
            return call.send_json({"tokens": tokens}, self.tokenize_status)
        return super().route_call(call)


@contextmanager
def run_template_replica(template=None, **options):
    with TemplateReplica(template or FakeTemplate(), **options) as replica:
        threading.Thread(target=replica.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield replica
        finally:
            replica.shutdown()
