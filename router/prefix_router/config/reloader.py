"""Reloads the YAML file when it changes.

Each poll reads the content through the path, which covers in-place writes, renames, swapped symbolic links
and network file systems. A partially written file is often valid YAML, so an edit is debounced: it applies
once the content is unchanged for some polls, and for more polls if the edit removes something.
"""

import logging
from dataclasses import replace
from pathlib import Path

from prefix_router.config.loader import RedisUrlValidator, parse_config, read_file
from prefix_router.config.schema import Config
from prefix_router.config.yaml_reader import ConfigError

POLL_INTERVAL_S = 0.25
DEBOUNCE_POLLS = 1
ERROR_DEBOUNCE_POLLS = 2
REMOVAL_DEBOUNCE_POLLS = 6
RESTART_ONLY_SETTINGS = ("listen", "admin_listen", "workers", "redis", "tls")

log = logging.getLogger(__name__)

type _LoadResult = Config | str  # A str is an error message.


class Reloader:
    def __init__(
        self, path: Path, config: Config, is_valid_redis_url: RedisUrlValidator | None = None
    ) -> None:
        self.config = config  # The last valid version.
        self.error: str | None = None  # Why the file's current content is invalid.
        self._path = path
        self._is_valid_redis_url = is_valid_redis_url
        self._last_content: bytes | None = None
        self._last_result: _LoadResult = config
        self._unchanged_polls = 0

    def poll(self) -> Config:
        """Returns the current config. Call it every POLL_INTERVAL_S. It may block on the file system."""
        self._debounce_result(self._load_file())
        return self.config

    def _load_file(self) -> _LoadResult:
        """Returns the previous result object if the content is unchanged."""
        try:
            previous_content, self._last_content = self._last_content, None
            self._last_content = read_file(self._path)
            if self._last_content == previous_content:
                return self._last_result
            return parse_config(self._last_content, self._path, self._is_valid_redis_url)
        except ConfigError as error:
            return str(error)

    def _debounce_result(self, result: _LoadResult) -> None:
        is_unchanged = result == self._last_result if isinstance(result, str) else result is self._last_result
        self._last_result = result
        self._unchanged_polls = self._unchanged_polls + 1 if is_unchanged else 0
        if isinstance(result, str):
            if self._unchanged_polls == ERROR_DEBOUNCE_POLLS:
                self.error = result
                log.error("%s The last good settings stay in use.", result)
        elif self._unchanged_polls == DEBOUNCE_POLLS and not _has_removals(self.config, result):
            self._apply_edit(result)
            self._unchanged_polls = REMOVAL_DEBOUNCE_POLLS  # So that the next branch does not apply it again.
        elif self._unchanged_polls == REMOVAL_DEBOUNCE_POLLS:
            self._apply_edit(result)

    def _apply_edit(self, edited: Config) -> None:
        retained = {name: getattr(self.config, name) for name in RESTART_ONLY_SETTINGS}
        if changed_names := [name for name, value in retained.items() if getattr(edited, name) != value]:
            log.warning(
                "%s: a change to %s takes effect only after a restart", self._path, ", ".join(changed_names)
            )
        config = replace(edited, **retained)
        if _collect_api_keys(self.config) and not _collect_api_keys(config):
            log.warning("%s: no API keys remain, so authentication is now disabled", self._path)
        if config != self.config or self.error:
            self.config, self.error = config, None
            log.info(
                "Reloaded %s: %d replicas listed, policy %s", self._path, len(config.replicas), config.policy
            )


def _collect_api_keys(config: Config) -> set[str]:
    return set(config.api_keys).union(*(tenant.api_keys for tenant in config.tenants.values()))


def _has_removals(old: Config, new: Config) -> bool:
    """Whether `new` lacks a replica, a drain flag, an API key or the salt secret that `old` has."""

    def collect_items(config: Config) -> set[object]:
        replicas = {(replica.name, replica.url, replica.api_key) for replica in config.replicas}
        drain_flags = {("drain", replica.name) for replica in config.replicas if replica.drain}
        return {*replicas, *drain_flags, *_collect_api_keys(config), config.salt_secret}

    return not collect_items(old) <= collect_items(new)
