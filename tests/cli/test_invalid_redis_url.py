import json
import socket

import pytest
from typer.testing import CliRunner

from prefix_router.cli.main import app


@pytest.fixture
def bound_port():
    """A `listen` port in use, so that `serve` exits even if it wrongly accepts the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield str(listener.getsockname()[1])


@pytest.mark.parametrize("command", ["check --config", "serve --config", "serve --redis"])
@pytest.mark.parametrize(
    "url",
    [
        "http://:s3cr3t@127.0.0.1",
        "redis://:s3cr3t@127.0.0.1:port",
        "redis://:s3cr3t@127.0.0.1:70000",
        "redis://:s3cr3t/x@127.0.0.1",
        "redis://:s3cr3t@[::1",
        "redis://:s3cr3t@127.0.0.1/0?no_such=1",
        "redis://:s3cr3t@127.0.0.1/0?db=first",
        "redis://:s3cr3t@127.0.0.1/0?ssl_ca_certs=ca.pem",
        "rediss://:s3cr3t@127.0.0.1/0?ssl_cert_reqs=s3cr3t",
        "unix://:s3cr3t@/redis.sock?no_such=1",
    ],
)
def test_invalid_redis_url_gives_a_one_line_error_without_the_password(tmp_path, bound_port, command, url):
    path = tmp_path / "router.yaml"
    path.write_text(f"replicas: [127.0.0.1:1]\nredis: {json.dumps(url)}\nlisten: {bound_port}\n")
    is_option = command.endswith("--redis")
    arguments = [url, "--replica", "127.0.0.1:1", "--listen", bound_port] if is_option else [str(path)]
    result = CliRunner().invoke(app, [*command.split(), *arguments], catch_exceptions=False)
    (message,) = result.output.splitlines()
    assert result.exit_code == 1
    assert message.startswith(("Bad option" if is_option else f"{path}, line 2") + ": bad address in redis")
    assert "s3cr3t" not in message
