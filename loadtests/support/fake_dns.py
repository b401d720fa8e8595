"""Runs `prefix-router` with a fake resolver: HOST resolves to the addresses in FILE, which a test can edit.

`python -m loadtests.support.fake_dns FILE serve ...`
"""

import socket
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from prefix_router.cli.main import app

HOST = "replicas.test"


def main() -> None:
    addresses_path, real_getaddrinfo = Path(sys.argv.pop(1)), socket.getaddrinfo

    def fake_getaddrinfo(host: str, *arguments: Any, **options: Any) -> list[Any]:
        addresses = addresses_path.read_text().split() if host == HOST else [host]
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            result for address in addresses for result in real_getaddrinfo(address, *arguments, **options)
        ]

    with patch("socket.getaddrinfo", fake_getaddrinfo):
        app()


if __name__ == "__main__":
    main()
