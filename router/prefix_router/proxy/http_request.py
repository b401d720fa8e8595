"""aiohttp's request with its parts as plain attributes, since each of its accessors costs a call."""

import asyncio

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import RawRequestMessage

from prefix_router.proxy.downstream import ClientConnection


class HttpRequest(web.BaseRequest):
    def __init__(
        self,
        head: RawRequestMessage,
        body: StreamReader,
        client: ClientConnection,
        writer: AbstractStreamWriter,
        task: asyncio.Task[None],
    ) -> None:
        super().__init__(head, body, client, writer, task, task.get_loop())
        self.head = head
        self.body = body
        self.client = client
