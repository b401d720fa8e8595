"""Checks that Redis accepts the commands that replication uses."""

import secrets

from prefix_router.cli.diagnostics.result import CheckResult
from prefix_router.replication.redis_connection import REDIS_ERRORS, RedisConnection, describe_error
from prefix_router.replication.shared_state import KEY_PREFIX


async def check_redis(url: str) -> CheckResult:
    result, connection = CheckResult("Redis"), RedisConnection(url)
    key = f"{KEY_PREFIX}:check:{secrets.token_hex(8)}"
    try:
        await connection.execute_commands(
            ("SET", key, 1, "EX", 5, "GET"), ("UNLINK", key), ("PUBLISH", key, 1)
        )
        result.details.append("accepts writes and messages")
    except REDIS_ERRORS as error:
        result.errors.append(
            f"Cannot be used: {describe_error(error).rstrip('.')}. "
            "Check its address and password, and that it is version 6.2 or newer."
        )
    finally:
        await connection.close()
    return result
