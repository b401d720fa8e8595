"""Loads a Config from a file, and applies the rules that a single field's annotation cannot express."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from prefix_router.config.addresses import DNS_PREFIX
from prefix_router.config.decoder import decode_document
from prefix_router.config.schema import (
    INVALID_PRICES_MESSAGE,
    REDIS_URL_EXAMPLE,
    Config,
    ReplicaConfig,
    hash_url,
)
from prefix_router.config.yaml_reader import BOOLEANS, ConfigError, YamlValue, read_document

MAX_FILE_BYTES = 1 << 20

# Whether the Redis client accepts a URL. The caller supplies it, since this package cannot import the client.
type RedisUrlValidator = Callable[[str], bool]
type _Values = Mapping[str, YamlValue]  # The source of each top-level setting, for line numbers.


def load_config(path: Path, is_valid_redis_url: RedisUrlValidator | None = None) -> Config:
    return parse_config(read_file(path), path, is_valid_redis_url)


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of 1 MB. Check the path.")
    return content


def parse_config(content: bytes, path: Path, is_valid_redis_url: RedisUrlValidator | None = None) -> Config:
    """`path` prefixes error messages, and relative paths in `content` start from its directory."""
    try:
        document = read_document(content)
        config = decode_document(document, Config, path.parent)
        config = replace(config, replicas=tuple(map(_set_derived_fields, config.replicas)))
        values = {name: value for name, (_, value) in document.read_entries().items()}
        _validate_replicas(config, values)
        _validate_redis(config, values, is_valid_redis_url)
        _validate_keys(config, values)
        _validate_listeners(config, values)
        _validate_record_directory(config, values)
        _validate_prices(config, values)
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply. Check the path.") from None
    return config


def _set_derived_fields(replica: ReplicaConfig) -> ReplicaConfig:
    url = replica.url.removeprefix(DNS_PREFIX)
    dns_name = urlsplit(url).hostname if url != replica.url else None
    name = replica.name or hash_url(url)
    return replace(replica, url=url, name=name, listed_as=name, dns_name=dns_name)


def _validate_replicas(config: Config, values: _Values) -> None:
    first_lines: dict[tuple[str, str], int] = {}
    for replica, value in zip(config.replicas, values["replicas"].list_items(), strict=True):
        for field_name, text in ("url", replica.url), ("name", replica.name):
            if first_line := first_lines.get((field_name, text)):
                raise value.create_error(
                    f"the replica on line {first_line} has this {field_name}. Change one."
                )
            first_lines[field_name, text] = value.line
        if replica.url.partition("://")[2] == str(config.listen):
            raise value.create_error("this is the router's own address. Change its port, or change `listen`.")


def _validate_redis(config: Config, values: _Values, is_valid_url: RedisUrlValidator | None) -> None:
    if config.redis and is_valid_url and not is_valid_url(config.redis):
        raise values["redis"].create_error(
            f"bad address in redis: the client rejects it or a query option. Write {REDIS_URL_EXAMPLE}."
        )
    if config.workers > 1 and not config.redis:
        raise values["workers"].create_error(
            "more than one worker needs `redis`. Add it, or set `workers: 1`."
        )


def _validate_keys(config: Config, values: _Values) -> None:
    if config.tenants and not config.salt_secret:
        raise values["tenants"].create_error(
            "tenants need a `salt_secret`. Generate one with `openssl rand -hex 32`."
        )
    if (value := values.get("api_keys") or values.get("tenants")) and not (config.api_keys or config.tenants):
        raise value.create_error(f"{value.label} is empty. Remove the line to disable authentication.")
    used_keys = set(config.api_keys)
    for name, tenant in config.tenants.items():
        if not used_keys.isdisjoint(tenant.api_keys):
            name_value, _ = values["tenants"].read_entries()[name]
            raise name_value.create_error(
                "one of this tenant's keys is also used elsewhere. Give it keys of its own."
            )
        used_keys.update(tenant.api_keys)


def _validate_listeners(config: Config, values: _Values) -> None:
    if config.listen == config.admin_listen and config.listen.port:
        value = values.get("admin_listen") or values["listen"]
        raise value.create_error("`listen` and `admin_listen` are the same address. Change one of the ports.")


def _validate_record_directory(config: Config, values: _Values) -> None:
    if config.record and (values["record"].read_text().lower() in BOOLEANS or os.path.isfile(config.record)):
        raise values["record"].create_error(
            "record takes a directory, as in `record: traffic`. Remove the line to disable recording."
        )


def _validate_prices(config: Config, values: _Values) -> None:
    if config.prices and config.prices.cached > config.prices.uncached:
        raise values["prices"].create_error(INVALID_PRICES_MESSAGE)
