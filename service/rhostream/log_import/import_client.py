"""A client that sends idempotent import requests to a running agent, one at a time."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from rhostream.errors import Refusal, RefusalReason, RhostreamError
from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import ReconnectingClient
from rhostream.protocol import payloads
from rhostream.protocol.imports import ImportQuery, ImportUpload
from rhostream.protocol.payloads import Message
from rhostream.protocol.topics import Topics

RETRY_SECONDS = 2
TIMEOUT_SECONDS = 30


class ImportClient:
    def __init__(self, broker: BrokerConfig, topics: Topics, source: str) -> None:
        self._broker = broker
        self._topics = topics
        self._source = source
        self._events: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()  # None: reconnected
        self._client = ReconnectingClient(
            broker,
            client_id=f"rhostream:replay:{secrets.token_hex(4)}",
            subscriptions=[(topics.get_topic(kind, source), 0) for kind in ("ack", "error")],
            on_messages=self._queue_replies,
            on_state_change=lambda: self._events.put_nowait(None),
        )

    @asynccontextmanager
    async def open_connection(self) -> AsyncIterator[None]:
        self._connection_task = asyncio.create_task(self._client.run())
        self._connection_task.add_done_callback(lambda _: self._events.put_nowait(None))
        try:
            yield
        finally:
            self._connection_task.cancel()
            await asyncio.wait([self._connection_task])

    async def send_request(self, request: ImportQuery | ImportUpload) -> dict[str, Any]:
        """Set `request.echo`, resend `request` until the service replies, and return the reply."""
        request.echo = secrets.randbits(62)
        payload = msgspec.msgpack.encode(request)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        was_unknown_agent = False
        while time.monotonic() < deadline:
            if self._connection_task.done():
                self._connection_task.result()  # raises if access was denied
            if self._client.error_message is None:
                self._client.publish_message(
                    self._topics.get_topic("transitions", self._source), payload
                )
            reply = await self._wait_for_reply(request.echo)
            if reply and "reason" not in reply:
                return reply
            if reply and (was_unknown_agent or reply["reason"] != RefusalReason.UNKNOWN_AGENT):
                raise RhostreamError(f"the service refused the log: {reply.get('message')}")
            if was_unknown_agent := bool(reply):  # the agent's service may be about to connect
                await asyncio.sleep(RETRY_SECONDS)
        timeout_message = f"no service responds for {self._topics.agent!r} at {self._broker}"
        raise RhostreamError(self._client.error_message or timeout_message)

    async def _wait_for_reply(self, echo: int) -> dict[str, Any] | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                while reply := await self._events.get():
                    if reply.get("echo") == echo or "reason" in reply:
                        return reply
        return None

    def _queue_replies(self, messages: list[Message]) -> None:
        for message in messages:
            with suppress(Refusal):
                if isinstance(reply := payloads.decode_payload(message.payload), dict):
                    self._events.put_nowait(reply)
