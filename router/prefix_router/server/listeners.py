"""Opens the client and admin ports."""

import errno
import logging
import socket

from prefix_router.config.addresses import Address
from prefix_router.config.schema import Config
from prefix_router.config.yaml_reader import ConfigError

BACKLOG = 4096

log = logging.getLogger(__name__)


def bind_socket(address: Address, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server(
        (address.host, address.port), family=family, backlog=backlog, dualstack_ipv6=address.host == "::"
    )


def open_client_listener(address: Address) -> socket.socket:
    try:
        return bind_socket(address, BACKLOG)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {address}: {error.strerror}. Change `listen`.") from None


def open_admin_listener(address: Address) -> socket.socket | None:
    """Returns None if the default address is in use, as by another router. Other failures raise."""
    try:
        listener = bind_socket(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE or address != Config.admin_listen:
            raise ConfigError(
                f"Cannot listen on {address}: {error.strerror}. Change `admin_listen`."
            ) from None
        log.warning(
            "%s is in use: this router has no admin port until it is free. Set `admin_listen`", address
        )
        return None
    log.info("Live page, status and metrics at http://%s", Address(address.host, listener.getsockname()[1]))
    return listener
