"""Expands each `dns+` entry into one server for each address of its host name."""

import asyncio
import logging
import socket
from collections.abc import Iterable, Sequence
from dataclasses import replace

from yarl import URL

from prefix_router.config.schema import ReplicaConfig, hash_url

log = logging.getLogger(__name__)


class Discovery:
    def __init__(self) -> None:
        self.errors: dict[str, str] = {}  # The error of each host whose latest lookup failed.
        self._addresses: dict[str, list[str]] = {}  # The last successful result for each host.

    async def resolve_all_hosts(self, entries: Iterable[ReplicaConfig]) -> bool:
        """Returns whether any host's addresses changed."""
        return any(await asyncio.gather(*map(self._resolve_host, _collect_hosts(entries))))

    async def resolve_new_hosts(self, entries: Iterable[ReplicaConfig]) -> None:
        """Resolves only the new hosts, so that a reload that adds none does not wait for the resolver."""
        await asyncio.gather(*map(self._resolve_host, _collect_hosts(entries) - self._addresses.keys()))

    def retain_hosts(self, entries: Iterable[ReplicaConfig]) -> None:
        for host in self._addresses.keys() - _collect_hosts(entries):
            del self._addresses[host]
            self.errors.pop(host, None)

    def list_servers(self, entries: Sequence[ReplicaConfig]) -> list[ReplicaConfig]:
        """An address that also has a static entry uses that entry's settings, so it can be drained."""
        seen_urls = {entry.url for entry in entries if not entry.dns_name}
        servers = []
        for entry in entries:
            if not entry.dns_name:
                servers.append(entry)
                continue
            for address in self._addresses.get(entry.dns_name, ()):
                url = str(URL(entry.url, encoded=True).with_host(address)).rstrip("/")
                if url not in seen_urls:
                    seen_urls.add(url)
                    servers.append(replace(entry, url=url, name=f"{entry.name}.{hash_url(url)}"))
        return servers

    async def _resolve_host(self, host: str) -> bool:
        """Returns whether its addresses changed. A failed lookup keeps the previous ones."""
        previous = self._addresses.setdefault(host, [])
        try:
            addresses = await asyncio.to_thread(_resolve_addresses, host)
        except OSError as error:
            if host not in self.errors:
                log.warning(
                    "%s has no addresses (%s); keeping the last %d", host, error.strerror, len(previous)
                )
            self.errors[host] = error.strerror or "the lookup failed"
            return False
        if self.errors.pop(host, None) or addresses != previous:
            log.info("%s has %d addresses", host, len(addresses))
        self._addresses[host] = addresses
        return addresses != previous


def _collect_hosts(entries: Iterable[ReplicaConfig]) -> set[str]:
    return {entry.dns_name for entry in entries if entry.dns_name}


def _resolve_addresses(host: str) -> list[str]:
    """Raises OSError if there are none. IPv4 takes precedence, so a dual-stack machine is one replica."""
    results = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4_results = [result for result in results if result[0] == socket.AF_INET]
    return sorted({str(result[4][0]) for result in ipv4_results or results})
