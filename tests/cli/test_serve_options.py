import socket

import pytest
from typer.testing import CliRunner

from prefix_router.cli.main import app


@pytest.mark.parametrize(
    ("option", "setting"), [("--slo-ttft", "ttft"), ("--slo-tpot", "tpot"), ("--on-max-hold", "on_max_hold")]
)
def test_option_is_validated_like_its_setting(option, setting):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # So that `serve` exits if it accepts the value.
        arguments = ["--replica", "127.0.0.1:1", "--listen", str(listener.getsockname()[1]), option, "0"]
        result = CliRunner().invoke(app, ["serve", *arguments], catch_exceptions=False)
    assert result.exit_code == 1
    assert result.output.startswith("Bad option")
    assert setting in result.output
