"""The worker's end of the subscriber process, which runs only while there are subscriptions."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from prefix_router.cluster.kv_events.messages import LENGTH, Subscriptions, SubscriptionUpdate, encode_message

CHILD_MODULE = "prefix_router.cluster.kv_events.subscriber_main"
RESTART_DELAY_S = 1.0

_decode_updates = msgspec.msgpack.Decoder(list[SubscriptionUpdate]).decode

log = logging.getLogger(__name__)


class SubscriberProcess:
    def __init__(self, on_update: Callable[[SubscriptionUpdate], None]) -> None:
        self._on_update = on_update
        self._subscriptions: Subscriptions = {}
        self._has_subscriptions = asyncio.Event()
        self._to_child: asyncio.StreamWriter | None = None

    def set_subscriptions(self, subscriptions: Subscriptions) -> None:
        if subscriptions == self._subscriptions:
            return
        self._subscriptions = subscriptions
        if subscriptions:
            self._has_subscriptions.set()
            self._send_subscriptions()
        else:
            self._has_subscriptions.clear()
            if self._to_child:
                self._to_child.close()

    async def run(self) -> None:
        while True:
            await self._has_subscriptions.wait()
            with suppress(OSError, EOFError):
                await self._run_child()
            if self._subscriptions:
                log.warning("The KV event subscriber process ended. It restarts in %g s", RESTART_DELAY_S)
                for subscription_id in list(self._subscriptions):
                    self._on_update(SubscriptionUpdate(subscription_id, False, 0, None))
                await asyncio.sleep(RESTART_DELAY_S)

    async def _run_child(self) -> None:
        pipe = asyncio.subprocess.PIPE
        # A separate session keeps Ctrl-C from ending it while the router drains.
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", CHILD_MODULE, stdin=pipe, stdout=pipe, start_new_session=True
        )
        assert child.stdout
        try:
            self._to_child = child.stdin
            self._send_subscriptions()
            while True:
                (length,) = LENGTH.unpack(await child.stdout.readexactly(LENGTH.size))
                for update in _decode_updates(await child.stdout.readexactly(length)):
                    self._on_update(update)
                await asyncio.sleep(0)  # Reading a buffered message does not yield.
        finally:
            self._to_child = None
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    def _send_subscriptions(self) -> None:
        if self._to_child and not self._to_child.is_closing():
            self._to_child.write(encode_message(self._subscriptions))
