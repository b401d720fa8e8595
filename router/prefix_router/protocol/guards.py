"""Rejects the request fields that make an engine connect to a host, or that impersonate the router."""

from collections.abc import Mapping
from typing import Any

from prefix_router.protocol.errors import RouterError
from prefix_router.protocol.session_id import SESSION_ID_PREFIX

HOST_FIELDS = (
    "kv_transfer_params",  # vLLM
    "ec_transfer_params",
    "bootstrap_host",  # SGLang
    "bootstrap_port",
    "disaggregated_params",  # TensorRT-LLM
    "migration_request",  # LMDeploy
)
# These keys of kv_transfer_params only limit how a request uses the replica's own offloading tiers.
_HARMLESS_KEYS = frozenset({"max_load_tokens", "max_offload_tokens", "kv_load_tiers"})


def reject_unsafe_fields(fields: Mapping[str, Any]) -> None:
    """vLLM reads these from `vllm_xargs` too."""
    extra_args = fields.get("vllm_xargs")
    for source in fields, extra_args if type(extra_args) is dict else {}:
        if is_reserved_session_id(source.get("session_id")):
            raise RouterError(400, f'session_id must not begin with "{SESSION_ID_PREFIX}".')
        for name in HOST_FIELDS:
            if not _is_harmless(source.get(name)):
                raise RouterError(400, f"{name} is not accepted, since it points a replica at another host.")


def is_reserved_session_id(value: object) -> bool:
    """The router trusts such an ID when a KV event repeats it."""
    return type(value) is str and value.startswith(SESSION_ID_PREFIX)


def _is_harmless(value: object) -> bool:
    if type(value) is dict:
        return all(key in _HARMLESS_KEYS or item is None or item is False for key, item in value.items())
    return value is None
