"""Warns about settings that are valid but insecure."""

from pathlib import Path

from prefix_router.cli.diagnostics.result import CheckResult
from prefix_router.config.schema import Config

MIN_SECRET_LENGTH = 16


def check_config(config: Config, path: Path) -> CheckResult:
    result = CheckResult(str(path), ["valid", f"policy {config.policy}, listening on {config.listen}"])
    if config.salt_secret and len(config.salt_secret) < MIN_SECRET_LENGTH:
        result.warnings.append(
            f"salt_secret has {len(config.salt_secret)} characters, so it can be guessed, and with it every "
            "tenant's salt. Generate one with `openssl rand -hex 32`."
        )
    if not config.listen.is_loopback and not (config.api_keys or config.tenants):
        result.warnings.append(
            f"{config.listen} is open to the network and the router requires no API key. "
            "Add `api_keys`, or listen on 127.0.0.1."
        )
    return result
