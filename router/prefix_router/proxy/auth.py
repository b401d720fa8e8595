"""Authenticates clients by API key, and applies the CORS policy."""

import hmac
from hashlib import blake2b

from aiohttp import web

from prefix_router.config.schema import Config
from prefix_router.protocol.errors import RouterError
from prefix_router.proxy.headers import ROUTER_HEADERS
from prefix_router.proxy.service_class import build_service_classes


class AccessControl:
    """Rebuilt for each version of the configuration."""

    def __init__(self, config: Config) -> None:
        self.cors_origins = config.cors_origins
        tenants_by_key = dict.fromkeys(config.api_keys, "")
        tenants_by_key |= {key: name for name, tenant in config.tenants.items() for key in tenant.api_keys}
        # Indexed by hash, so that lookup time reveals neither the number of keys nor a partial match.
        self._keys = {
            _hash_key(_encode_key(key)): (_encode_key(key), tenant) for key, tenant in tenants_by_key.items()
        }
        self.requires_key = bool(tenants_by_key or config.tenants)
        self.salt_secret = config.salt_secret if config.tenants else None
        self.service_classes = build_service_classes(config)

    def authenticate(self, request: web.BaseRequest) -> str:
        """Returns the key's tenant, or "" for a key under `api_keys`."""
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        for key in (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key")):
            entry = self._keys.get(_hash_key(_encode_key(key))) if key else None
            if key and entry and hmac.compare_digest(entry[0], _encode_key(key)):
                return entry[1]
        raise RouterError(401, "The API key is missing or wrong. Send it as a Bearer token or as x-api-key.")

    def format_cors_lines(self, request: web.BaseRequest) -> str:
        origin = self._get_allowed_origin(request)
        if origin is None:
            return "Vary: Origin\r\n"
        return (
            f"Vary: Origin\r\nAccess-Control-Allow-Origin: {origin}\r\n"
            f"Access-Control-Expose-Headers: {ROUTER_HEADERS}, Retry-After\r\n"
        )

    def build_preflight_response(self, request: web.BaseRequest) -> web.Response:
        """A browser sends the preflight without a key."""
        if self._get_allowed_origin(request) is None:
            raise RouterError(403, "This origin is not in the router's cors_origins.")
        requested_headers = request.headers.get("Access-Control-Request-Headers", "")
        allowed = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": requested_headers
            if requested_headers.isascii() and requested_headers.isprintable()
            else "",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=allowed)

    def _get_allowed_origin(self, request: web.BaseRequest) -> str | None:
        origin = request.headers.get("Origin")
        return origin if origin in self.cors_origins else "*" if "*" in self.cors_origins else None


def _encode_key(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _hash_key(key: bytes) -> bytes:
    return blake2b(key).digest()
