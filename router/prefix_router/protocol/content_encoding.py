"""Decodes a request body's Content-Encoding completely, or rejects it."""

import zlib
from collections.abc import Callable
from compression import zstd
from functools import partial

from prefix_router.protocol.errors import RouterError
from prefix_router.protocol.limits import MAX_BODY_BYTES

MAX_FRAMES = 1024

_create_zlib_decompressor = partial(zlib.decompressobj, zlib.MAX_WBITS | 32)  # Accepts either header.
_DECOMPRESSORS: dict[bytes, Callable[[], zlib._Decompress | zstd.ZstdDecompressor]] = {
    b"gzip": _create_zlib_decompressor,
    b"x-gzip": _create_zlib_decompressor,
    b"deflate": _create_zlib_decompressor,
    b"zstd": zstd.ZstdDecompressor,
}


def parse_encoding(fields: list[tuple[bytes, bytes]]) -> bytes:
    """The one coding that the Content-Encoding fields name, or b"" for an identity body."""
    listed = b",".join([value for name, value in fields if name == b"content-encoding"])
    encoding = listed.strip().lower()
    if encoding in (b"", b"identity"):
        return b""
    if encoding not in _DECOMPRESSORS:
        raise RouterError(415, "Content-Encoding must be exactly one of gzip, deflate and zstd.")
    return encoding


def decompress(body: bytes, encoding: bytes) -> bytes:
    """Reads every concatenated frame, since a replica's decoder may."""
    frames, remaining_bytes = [], MAX_BODY_BYTES
    for _ in range(MAX_FRAMES):
        decompressor = _DECOMPRESSORS[encoding]()
        try:
            frames.append(decompressor.decompress(body, remaining_bytes + 1))
        except zlib.error, zstd.ZstdError:
            break
        remaining_bytes -= len(frames[-1])
        if remaining_bytes < 0:
            raise RouterError(413, f"The request body expands past the limit of {MAX_BODY_BYTES >> 20} MiB.")
        if not decompressor.eof:
            break
        if not (body := decompressor.unused_data.lstrip(b"\0")):  # gzip allows zero padding.
            return b"".join(frames)
    raise RouterError(400, f"The request body is not valid {encoding.decode()} data.")
