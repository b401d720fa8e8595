"""The configuration and the TLS certificate of a running router, both kept current from their files."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

from prefix_router.config import reloader
from prefix_router.config.schema import Config
from prefix_router.config.yaml_reader import ConfigError
from prefix_router.replication.redis_connection import RedisConnection
from prefix_router.server.tls import Certificate

log = logging.getLogger(__name__)


def is_valid_redis_url(url: str) -> bool:
    """Whether the Redis client accepts `url` and its query options. Opens no connection."""
    try:
        RedisConnection(url)
    except Exception:  # noqa: BLE001  Options become constructor arguments, so the error can be of any type.
        return False
    return True


class LiveSettings:
    """A worker inherits the supervisor's instance across the fork, so it starts from the last valid files."""

    def __init__(self, config: Config, path: Path | None) -> None:
        """Loads the certificate, or raises ConfigError. Without `path`, the config is never reloaded."""
        self.config = config
        self.reloader = reloader.Reloader(path, config, is_valid_redis_url) if path else None
        self._certificate = Certificate(config.tls.cert, config.tls.key) if config.tls else None

    @property
    def tls_context(self) -> ssl.SSLContext | None:
        return self._certificate.context if self._certificate else None

    def poll_files(self) -> None:
        """Call it every POLL_INTERVAL_S. It may block on the file system."""
        if self.reloader:
            self.config = self.reloader.poll()
        try:
            if self._certificate and self._certificate.poll_files():
                log.info("Reloaded %s: new connections get it", self._certificate.cert_path)
        except ConfigError as error:
            log.error("%s The last good certificate stays in use.", error)

    async def watch_config(self) -> AsyncIterator[Config]:
        """Polls the files, and yields each new version of the config."""
        while self.reloader:
            previous = self.config
            await asyncio.sleep(reloader.POLL_INTERVAL_S)
            await asyncio.to_thread(self.poll_files)
            if self.config is not previous:
                yield self.config
