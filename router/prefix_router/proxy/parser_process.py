"""Parses large and compressed bodies in a child process, so that they delay no client's tokens.

A thread would not help, since the JSON parser holds the GIL. The child starts when first needed, takes one
body at a time, and ends when its input closes. Each message is a length and then that many bytes.
"""

import asyncio
import pickle
import resource
import struct
import sys
from contextlib import suppress

from prefix_router.protocol import limits
from prefix_router.protocol.errors import RouterError
from prefix_router.protocol.request_parser import ParseContext, ParsedBody, parse_body
from prefix_router.proxy.process_tuning import configure_malloc

_LENGTH = struct.Struct("Q")


class ParserProcess:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._child: asyncio.subprocess.Process | None = None

    async def parse_body(self, parts: list[bytes], context: ParseContext) -> ParsedBody:
        async with self._lock:
            result: ParsedBody | RouterError | None = None
            try:
                result = await self._call_child(parts, context)
            except (OSError, EOFError) as error:
                raise RouterError(503, "The router's body parser process failed.") from error
            finally:
                if result is None:  # Its pipes are now in the middle of a message.
                    await self.aclose()
        if isinstance(result, RouterError):
            raise result
        return result

    async def aclose(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    async def _call_child(self, parts: list[bytes], context: ParseContext) -> ParsedBody | RouterError:
        if self._child is None or self._child.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            # A separate session keeps Ctrl-C from ending it while the router drains.
            self._child = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, start_new_session=True
            )
        to_child, from_child = self._child.stdin, self._child.stdout
        assert to_child and from_child
        encoded_context = pickle.dumps(context)
        for part in (
            _LENGTH.pack(len(encoded_context)),
            encoded_context,
            _LENGTH.pack(sum(map(len, parts))),
            *parts,
        ):
            to_child.write(part)
            await to_child.drain()
        (length,) = _LENGTH.unpack(await from_child.readexactly(_LENGTH.size))
        result: ParsedBody | RouterError = pickle.loads(await from_child.readexactly(length))
        return result


def _read_message() -> bytes:
    header = sys.stdin.buffer.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        sys.exit()
    return sys.stdin.buffer.read(*_LENGTH.unpack(header))


def _handle_call() -> bytes:
    context = pickle.loads(_read_message())
    try:
        return pickle.dumps(parse_body(_read_message(), context))
    except RouterError as error:
        return pickle.dumps(error)
    except MemoryError:
        pass  # The traceback holds the partial parse until this block ends.
    limit = f"{limits.MAX_PARSER_BYTES >> 20} MiB"
    return pickle.dumps(RouterError(413, f"The request body takes more than the limit of {limit} to parse."))


def _write_message(message: bytes) -> None:
    sys.stdout.buffer.writelines((_LENGTH.pack(len(message)), message))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(ValueError):  # The process already has a lower limit.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.MAX_PARSER_BYTES, limits.MAX_PARSER_BYTES))
    configure_malloc(mmap_threshold=32 << 20, trim_threshold=128 << 20)
    while True:
        _write_message(_handle_call())
