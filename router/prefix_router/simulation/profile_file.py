"""The profile.json format that `measure` writes. Later releases must keep reading every version."""

from codecs import BOM_UTF8
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType

from prefix_router.simulation.profile import EngineProfile

PROFILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20
GIB = 1 << 30  # The unit of vLLM's --kv-offloading-size.
MAX_CPU_CACHE_TOKENS = 10_000_000_000

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]
TokenCount = Annotated[int, msgspec.Meta(ge=1, le=1_000_000_000)]


class ProfileError(Exception):
    """The profile file is unreadable or invalid."""


class EngineParameters(msgspec.Struct, forbid_unknown_fields=True):
    """The measured fields of `EngineProfile`. A size that the replica did not report is None.

    The CPU tier's fields are left out of the file if they were not measured.
    """

    min_step_s: Annotated[float, msgspec.Meta(gt=0, le=3600)]
    token_s: Seconds
    prefill_pair_s: Seconds
    decode_context_s: Seconds
    prefix_caching: bool = True
    cache_tokens: TokenCount | None = None
    block_tokens: TokenCount | None = None
    cpu_cache_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_CPU_CACHE_TOKENS)] | UnsetType = UNSET
    load_token_s: Seconds | UnsetType = UNSET
    kv_bytes_per_token: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] | UnsetType = UNSET

    def apply_to(self, profile: EngineProfile) -> EngineProfile:
        """Returns a copy of `profile` with every field that has a value overridden."""
        fields = msgspec.structs.asdict(self).items()
        return replace(profile, **{name: value for name, value in fields if value not in (None, UNSET)})


class _VersionHeader(msgspec.Struct):
    profile_version: int


class ProfileFile(_VersionHeader):
    model: str
    measured_at: str
    engine: EngineParameters


def read_profile(path: Path) -> ProfileFile:
    """`path` is a profile file, or the output directory of `measure`."""
    path = path / "profile.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES).removeprefix(BOM_UTF8)
        version = msgspec.json.decode(content, type=_VersionHeader, strict=False).profile_version
        if version != PROFILE_VERSION:
            raise ProfileError(
                f"{path} is a version {version} profile, and this release reads version {PROFILE_VERSION}"
            )
        return msgspec.json.decode(content, type=ProfileFile, strict=False)
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ProfileError(
            f"{path} is not a profile in the UTF-8 JSON format of `measure`: {error}"
        ) from None


def format_gib(token_count: int, kv_bytes_per_token: int) -> str:
    """The memory that the KV of `token_count` tokens takes."""
    size_gib = token_count * kv_bytes_per_token / GIB
    return f"{size_gib:,.0f} GiB" if size_gib >= 100 else f"{size_gib:.3g} GiB"
