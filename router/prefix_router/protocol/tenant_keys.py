"""Derives a tenant's own version of each client value that an engine uses as a key.

All are HMACs under `salt_secret`, so no client can compute another tenant's.
"""

import hmac
import re
import secrets
from functools import lru_cache
from typing import Any

_SIGNED_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{24})_([0-9a-f]{16})")
# The key as JSON spells it, or an escape that could be one of its letters.
_UUID_KEY = re.compile(rb'uuid"\s*:')
_ESCAPED_LETTER = re.compile(rb"\\u00(?:75|69|64)")
_PART_LISTS = ("content", "output")
# A client's own JSON, in which `uuid` is data and reaches the prompt as text.
_OPAQUE_FIELDS = frozenset(
    {
        "tools",
        "text",
        "metadata",
        "response_format",
        "structured_outputs",
        "output_config",
        "chat_template_kwargs",
    }
)


def derive_salt(secret: str, tenant: str, client_salt: str | None) -> str:
    # A client's salt may be of any size, so it is not cached.
    return (_sign if client_salt else _sign_cached)(secret, tenant, client_salt)


def may_contain_uuid(text: bytes) -> bool:
    return bool(
        (text.find(b'uuid"') >= 0 and _UUID_KEY.search(text))
        or (text.find(b"\\u00") >= 0 and _ESCAPED_LETTER.search(text))
    )


def replace_media_uuids(body: dict[str, Any], secret: str, tenant: str) -> bool:
    """Edits `body` in place, and returns whether any content part had a `uuid`."""
    is_edited = False
    stack: list[tuple[str, Any]] = [item for item in body.items() if item[0] not in _OPAQUE_FIELDS]
    while stack:
        name, value = stack.pop()
        if type(value) is dict:
            is_tool_call = value.get("type") == "tool_use"
            stack += [item for item in value.items() if not (is_tool_call and item[0] == "input")]
        elif type(value) is list:
            for item in value:
                if name in _PART_LISTS and type(item) is dict and item.get("uuid") is not None:
                    item["uuid"], is_edited = _sign(secret, tenant, "uuid", str(item["uuid"])), True
                if isinstance(item, dict | list):
                    stack.append((name, item))
    return is_edited


def create_response_id(secret: str, tenant: str) -> str:
    """An ID that proves its tenant, so that no router needs stored state to know the owner."""
    nonce = secrets.token_hex(12)
    return f"resp_{nonce}_{_sign_nonce(secret, tenant, nonce)}"


def is_response_owner(secret: str, tenant: str, response_id: str) -> bool | None:
    """None for an ID that `create_response_id` did not make."""
    match = _SIGNED_RESPONSE_ID.fullmatch(response_id)
    return match and hmac.compare_digest(match[2], _sign_nonce(secret, tenant, match[1]))


def _sign_nonce(secret: str, tenant: str, nonce: str) -> str:
    return _sign(secret, tenant, "response", nonce)[:16]


def _sign(secret: str, *values: str | None) -> str:
    return hmac.digest(secret.encode(), ascii(values).encode(), "sha256").hex()


_sign_cached = lru_cache(1024)(_sign)
