"""Removes from a conversation the reasoning that its chat template does not render."""

from typing import Any

from xxhash import xxh3_64

from prefix_router.protocol.chat_template import Retention

THINK_END_TAG = "</think>"

_THINKING_BLOCKS = "thinking", "redacted_thinking"

type Message = dict[str, Any]


def drop_reasoning(messages: list[Message], retention: Retention, inline_retention: Retention) -> str | None:
    """Edits `messages` in place. Returns an ID for the conversation, if it needs one.

    Under Retention.CURRENT_TURN, a new user turn does not contain the previous prompt, so the cache index
    cannot identify it as a continuation. The ID is a hash of the first reasoning and the message before
    it, which every later request of the conversation repeats.
    """
    first = _find_first_reasoning(messages, inline_retention is not Retention.ALL)
    if first is None:
        return None
    conversation_id = None
    if Retention.CURRENT_TURN in (retention, inline_retention):
        conversation_id = _hash_messages(messages[first and first - 1 : first + 1])
    # By Retention: the index of the first message that keeps its reasoning.
    first_kept = len(messages), _find_last_user_turn(messages), 0
    for message in messages[first : first_kept[inline_retention]]:
        if message.get("role") == "assistant":
            _strip_think_tags(message)
    kept = []
    for message in messages[first : first_kept[retention]]:
        if message.get("role") == "assistant":
            message.pop("reasoning", None)
            message.pop("reasoning_content", None)
            if type(content := message.get("content")) is list:
                message["content"] = [
                    part for part in content if _get_part_type(part) not in _THINKING_BLOCKS
                ]
        elif message.get("type") == "reasoning":  # A Responses API item.
            continue
        kept.append(message)
    messages[first : first_kept[retention]] = kept
    return conversation_id


def _find_first_reasoning(messages: list[Message], includes_think_tags: bool) -> int | None:
    for index, message in enumerate(messages):
        if (role := message.get("role")) == "assistant":
            if message.get("reasoning") or message.get("reasoning_content"):
                return index
            if type(text := message.get("content")) is list:
                for part in text:
                    if type(part) is dict and part.get("type") in _THINKING_BLOCKS:
                        return index
                text = _get_first_text(text)
            if includes_think_tags and type(text) is str and THINK_END_TAG in text:
                return index
        elif role is None and message.get("type") == "reasoning":
            return index
    return None


def _find_last_user_turn(messages: list[Message]) -> int:
    """A Messages API user message that has only tool results is not a user turn."""
    for index in reversed(range(len(messages))):
        if messages[index].get("role") == "user":
            content = messages[index].get("content")
            if type(content) is not list or any(_get_part_type(part) != "tool_result" for part in content):
                return index
    return 0


def _strip_think_tags(message: Message) -> None:
    """Removes the text up to the end tag. The start tag may have been part of the prompt."""
    content = message.get("content")
    text = _get_first_text(content) if type(content) is list else content
    if type(text) is not str or THINK_END_TAG not in text:
        return
    answer = text.rpartition(THINK_END_TAG)[2].lstrip("\n")
    if type(content) is not list:
        message["content"] = answer
    elif answer:
        content[0]["text"] = answer
    else:
        del content[0]


def _get_first_text(parts: list[Any]) -> object:
    return parts[0].get("text") if parts and type(parts[0]) is dict else None


def _get_part_type(part: object) -> object:
    return part.get("type") if type(part) is dict else None


def _hash_messages(messages: list[Message]) -> str:
    """Hashes only the text, since clients move `cache_control` and respell content between turns."""
    digest = xxh3_64()
    for message in messages:
        content = message.get("content") or message.get("summary")
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        for part in [reasoning, *content] if type(content) is list else (reasoning, content):
            text = part.get("text") or part.get("thinking") if type(part) is dict else part
            if type(text) is str:
                digest.update(text.encode())
    return digest.hexdigest()
