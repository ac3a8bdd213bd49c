"""An agent's persistent MQTT session, which receives its transitions and steps."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import aiomqtt

from rhostream import limits
from rhostream.core.ingestion import TOPIC_KINDS, Reply
from rhostream.mqtt.client import ReconnectingClient
from rhostream.protocol.payloads import Message
from rhostream.protocol.topics import Topics
from rhostream.server.context import WorkerContext
from rhostream.server.inbox import Inbox
from rhostream.server.redelivery import RedeliveryFilter
from rhostream.storage.store import StoreError

TOTAL_INBOX_BYTES = 32 * 2**20  # divided among the agents
MIN_INBOX_BYTES = 2**19


def get_client_id(topics: Topics) -> str:
    return f"{topics.prefix}:{topics.agent}".replace("/", ":")


def get_topic_filters(topics: Topics) -> list[str]:
    return [topics.get_topic(kind, "#") for kind in TOPIC_KINDS]


class AgentConnection:
    """Queues received messages in `inbox`, and stops reading the socket while that is full."""

    def __init__(
        self, agent_name: str, context: WorkerContext, on_connect: Callable[[], None]
    ) -> None:
        self.topics = Topics(context.prefix, agent_name)
        self.inbox = Inbox(max(TOTAL_INBOX_BYTES // len(context.agents), MIN_INBOX_BYTES))
        self.redeliveries = RedeliveryFilter()
        self.is_closing = False
        self.has_connected = asyncio.Event()
        self.client = ReconnectingClient(
            context.broker,
            client_id=get_client_id(self.topics),
            subscriptions=[(topic, 1) for topic in get_topic_filters(self.topics)],
            on_messages=self._enqueue_messages,
            on_state_change=partial(self._handle_connection_change, on_connect),
            max_payload_bytes=limits.MAX_BATCH_BYTES,
            persistent_session=True,
            will=aiomqtt.Will(
                self.topics.get_topic("status"), b'{"online":false}', qos=1, retain=True
            ),
            before_connect=self._wait_until_safe_to_connect,
            max_packet_bytes=context.max_packet_bytes,
        )
        self._context = context
        self._step_topic = self.topics.get_topic("step")
        self._first_connect_time: float | None = None

    @property
    def uptime_seconds(self) -> float:
        """The time since the agent first connected."""
        start_time = self._first_connect_time
        return 0.0 if start_time is None else time.monotonic() - start_time

    async def receive_messages(self) -> list[Message]:
        """Wait for the next batch of messages, which is empty after `inbox.wake_consumer`.

        The caller must have finished processing the previous batch.
        """
        inbox = self.inbox
        priority = self._context.step_priority
        if not inbox:
            inbox.drained.set()
            priority.end_step(self.topics.agent)
        await inbox.ready.wait()
        was_full = inbox.is_full
        messages = inbox.pop_messages(priority.batch_limits.commit_bytes)
        if was_full and not (inbox.is_full or self.is_closing) and self.client.connection:
            self.client.connection.resume_reading()
        return messages

    def send_replies(self, messages: list[Message], replies: list[Reply]) -> None:
        """Send the PUBACKs for the committed `messages`, and then `replies`."""
        connection = self.client.connection
        if not (connection and connection.is_open):
            self.redeliveries.expect_messages(messages)
            return
        connection.queue_pubacks([message.packet_id for message in messages if message.packet_id])
        for reply in replies:
            self.client.publish_message(
                self.topics.get_topic(reply.kind, reply.source), reply.payload, reply.qos
            )
        connection.flush()

    async def drain_inbox(self) -> None:
        """Stop receiving, and wait until all received messages have been processed."""
        self.is_closing = True
        if self.client.connection:
            self.client.connection.pause_reading()
        await self.inbox.drained.wait()

    def _enqueue_messages(self, messages: list[Message]) -> None:
        if self.is_closing:
            return
        self.inbox.push_messages(messages)
        if messages[-1].topic.startswith(self._step_topic):
            self._context.step_priority.begin_step(self.topics.agent)
        if self.inbox.is_full and self.client.connection:
            self.client.connection.pause_reading()

    async def _wait_until_safe_to_connect(self) -> None:
        # Drain the inbox first, because its packet ids are valid only on the previous connection.
        await self.inbox.drained.wait()
        committer = self._context.committer
        while True:  # confirm ownership, or the shared client id could evict the current owner
            try:
                await committer.submit_call(
                    partial(committer.store.confirm_ownership, self.topics.agent)
                )
                await self._context.check_ownership(self.topics.agent, self.uptime_seconds)
                return
            except StoreError:
                await asyncio.sleep(1)

    def _handle_connection_change(self, on_connect: Callable[[], None]) -> None:
        if self.client.error_message is None:
            self.has_connected.set()
            self._first_connect_time = self._first_connect_time or time.monotonic()
            on_connect()
        self._context.on_connection_change(self.client)
