"""One connection to Redis that pipelines commands.

redis-py's client would reconnect and retry silently, but the router must know when it has missed messages.
"""

import asyncio
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection, ConnectionPool
from redis.exceptions import RedisError, ResponseError

TIMEOUT_S = 3.0
REDIS_ERRORS = (RedisError, OSError)  # A TimeoutError is an OSError.

type Command = tuple[str | bytes | float, ...]


class RedisConnection:
    def __init__(self, url: str) -> None:
        pool = ConnectionPool.from_url(url, protocol=2, socket_timeout=None, driver_info=None)
        self._connection: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
        self.database = self._connection.db

    async def execute_commands(self, *commands: Command) -> list[Any]:
        """Connects if necessary. The first error response is raised after all responses have been read."""
        # redis-py's packer is pure Python. The type stub of hiredis's allows only a 1-tuple.
        packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
        async with asyncio.timeout(TIMEOUT_S):
            await self._connection.send_packed_command(packed, check_health=False)
            responses = [await self._read_response() for _ in commands]
        for response in responses:
            if isinstance(response, ResponseError):
                raise response
        return responses

    async def read_message(self) -> Any:
        """Returns the payload of the next pub/sub message, after SUBSCRIBE."""
        async with asyncio.timeout(TIMEOUT_S):
            return (await self._connection.read_response())[-1]

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)

    async def _read_response(self) -> Any:
        try:
            return await self._connection.read_response()
        except ResponseError as error:
            return error


def describe_error(error: BaseException) -> str:
    return str(error) or f"no answer in {TIMEOUT_S:g} s"
