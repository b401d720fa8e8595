"""Every setting of the YAML file.

To add one, add a field here and a row to docs/configuration.md. Its type may be bool, int, float, str, Path,
a Literal, a tuple, a Mapping or another dataclass. A field without a default is required. Declare ranges and
patterns with `msgspec.Meta`, and set `repr=False` on a secret.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from xxhash import xxh3_64_hexdigest

from prefix_router.config.addresses import (
    Address,
    parse_listen_address,
    parse_origin,
    parse_redis_url,
    parse_replica_url,
)
from prefix_router.config.annotations import (
    AddressParser,
    Choices,
    Derived,
    InvalidMessage,
    MissingMessage,
    Shorthand,
    Unit,
)
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.slo import DEFAULT_SLO, Slo

MAX_NAME_LENGTH = 100
MIN_SLO_S, MAX_SLO_S = 0.0001, 86_400
REDIS_URL_EXAMPLE = (
    "redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS, and percent-encode any / ? # in the password"
)
INVALID_PRICES_MESSAGE = "prices needs `uncached` and a lower `cached`, each for a million prompt tokens."
_NO_TENANT_KEYS_MESSAGE = 'this tenant has no keys. Add `api_keys: ["${NAME}"]`, or remove the tenant.'

type Name = Annotated[
    str,
    Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]*\Z", max_length=MAX_NAME_LENGTH),
    InvalidMessage(f"a name must be one line of at most {MAX_NAME_LENGTH} printable characters."),
]
type ApiKey = Annotated[
    str,
    Meta(pattern=r"\A(?!.*,)[!-~]+\Z"),
    InvalidMessage(
        "a key has a space, a comma or a character that is not ASCII. "
        "Use straight quotes, and write several keys as [first, second]."
    ),
]
type ListenAddress = Annotated[
    Address, AddressParser(parse_listen_address, "127.0.0.1:8080, or 0.0.0.0:8080 for every interface")
]
type ReplicaUrl = Annotated[
    str,
    AddressParser(parse_replica_url, "a line `- http://127.0.0.1:8001` for each replica"),
    MissingMessage("this replica has no `url`. Add one, or remove the dash that begins the line."),
]
type RedisUrl = Annotated[str, AddressParser(parse_redis_url, REDIS_URL_EXAMPLE)]
type Origin = Annotated[str, AddressParser(parse_origin, "an origin such as https://chat.example.com")]
type PemPath = Annotated[
    Path, MissingMessage("tls needs both `cert` and `key`, each the path of a PEM file.")
]
type Price = Annotated[float, Meta(ge=0, le=1e9), MissingMessage(INVALID_PRICES_MESSAGE)]
type Weight = Annotated[float, Meta(ge=0.01, le=1000)]
type MaxHold = Annotated[float, Meta(ge=0, le=86_400), Unit("s")]
type SloSeconds = Annotated[float, Meta(ge=MIN_SLO_S, le=MAX_SLO_S), Unit("s")]
type TokenCount = Annotated[int, Meta(ge=0, le=1_000_000_000)]
type TenantKeys = Annotated[
    tuple[ApiKey, ...],
    Meta(min_length=1),
    InvalidMessage(_NO_TENANT_KEYS_MESSAGE),
    MissingMessage(_NO_TENANT_KEYS_MESSAGE),
]
type Replicas = Annotated[
    tuple[Annotated[ReplicaConfig, Shorthand("url")], ...],
    Meta(min_length=1),
    InvalidMessage("`replicas` is empty. List at least one, if necessary with `drain: true`."),
    MissingMessage("`replicas` is missing. Add a line such as `replicas: [127.0.0.1:8001]`."),
]


@dataclass(frozen=True)
class ReplicaConfig:
    """An entry of `replicas`, or a replica expanded from one per DNS address and data-parallel rank."""

    url: ReplicaUrl  # With a scheme and an optional base path, but no /v1 and no trailing slash.
    name: Name = ""  # The loader substitutes hash_url(url).
    weight: Weight = 1.0
    drain: bool = False
    api_key: ApiKey | None = field(default=None, repr=False)
    cache_tokens: TokenCount = 0  # Per rank. 0 means the size that the engine reports, or else a learned one.
    cpu_cache_tokens: TokenCount = 0
    listed_as: Annotated[str, Derived()] = ""  # The name of the entry.
    dns_name: Annotated[str | None, Derived()] = None
    rank: Annotated[int | None, Derived()] = None

    @property
    def tls_name(self) -> str | None:
        """The host name to verify for a server discovered by DNS, whose `url` has only an IP address."""
        return self.dns_name if self.url.startswith("https:") else None


@dataclass(frozen=True)
class SloConfig:
    ttft: SloSeconds | None = None
    tpot: SloSeconds | None = None

    def resolve(self, inherited: Slo) -> Slo:
        return Slo(self.ttft or inherited.ttft_s, self.tpot or inherited.tpot_s)


@dataclass(frozen=True)
class TenantConfig:
    api_keys: TenantKeys = field(repr=False)
    weight: Weight = 1.0
    priority: Annotated[int, Meta(ge=-100_000, le=100_000)] = 0
    slo: SloConfig = SloConfig()
    max_hold: MaxHold | None = None


@dataclass(frozen=True)
class Prices:
    """Per million prompt tokens, in any one currency."""

    uncached: Price
    cached: Price

    def compute_savings(self, cached_tokens: float) -> float:
        return cached_tokens * (self.uncached - self.cached) / 1e6


@dataclass(frozen=True)
class TlsConfig:
    """The loader does not open the files, so a certificate renewal in progress never invalidates an edit."""

    cert: PemPath
    key: PemPath


@dataclass(frozen=True)
class Config:
    replicas: Replicas
    listen: ListenAddress = Address("127.0.0.1", 8080)  # noqa: RUF009
    admin_listen: ListenAddress = Address("127.0.0.1", 9080)  # noqa: RUF009
    policy: Annotated[str, Choices(POLICIES)] = "prefix"
    workers: Annotated[int, Meta(ge=1, le=99)] = 1
    redis: RedisUrl | None = field(default=None, repr=False)
    slo: SloConfig = SloConfig(DEFAULT_SLO.ttft_s, DEFAULT_SLO.tpot_s)
    max_hold: MaxHold = 45.0
    on_max_hold: Literal["dispatch", "reject"] = "dispatch"
    api_keys: tuple[ApiKey, ...] = field(default=(), repr=False)
    tenants: Mapping[Name, TenantConfig] = field(default_factory=dict, repr=False)
    salt_secret: str | None = field(default=None, repr=False)
    tls: TlsConfig | None = None
    cors_origins: tuple[Origin, ...] = ()
    record: Path | None = None  # The output directory of the traffic recording.
    record_max_mb: Annotated[float, Meta(ge=1, le=100_000)] = 100.0
    log_requests: bool = False
    prices: Prices | None = None


def hash_url(url: str) -> str:
    return xxh3_64_hexdigest(url.encode())[:8]
