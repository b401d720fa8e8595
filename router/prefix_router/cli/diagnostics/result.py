"""The result of checking one subject: the config file, a replica, a DNS name or Redis."""

from dataclasses import dataclass, field


@dataclass
class CheckResult:
    subject: str
    details: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # The router works, but is degraded or insecure.
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Optional improvements, which do not affect the status.
