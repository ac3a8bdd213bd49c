"""Detection of another service, with a separate store, that runs an agent of the same name.

Both would use one client id, evict each other, and split the stream between their stores. So before
an agent connects, the service sends a query on the agent's `owner` topic. An instance responds only
while its store confirms that it owns the agent, which a shared store confirms to just one instance.
If both services have run the agent, the one with the longer uptime keeps it.
"""

import asyncio
import os
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiomqtt

from rhostream.errors import Refusal, RhostreamError, format_value
from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import AccessDeniedError, ReconnectingClient
from rhostream.protocol import payloads, topics
from rhostream.protocol.payloads import Message

# A query times out only if the retained status is wrongly online, as after a power failure.
RESPONSE_TIMEOUT_SECONDS = 2


class OwnershipConflictError(RhostreamError):
    """Another service runs the agent."""


class AgentOwner(Protocol):
    async def get_uptime_seconds(self, agent_name: str) -> float | None:
        """Return the agent's uptime on this instance, or None unless ownership is confirmed."""

    def surrender_agent(self, agent_name: str, error: Exception) -> None: ...


@dataclass
class _Query:
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    is_online: bool = False  # by the retained status, which arrives before the query's echo
    response: dict[str, Any] | None = None
    completed: asyncio.Event = field(default_factory=asyncio.Event)


class OwnershipChecker:
    def __init__(self, broker: BrokerConfig, prefix: str) -> None:
        self._broker = broker
        self._prefix = prefix
        self._sent_queries: dict[str, _Query] = {}  # by agent
        self._received_queries = asyncio.Queue[tuple[str, dict[str, Any]]](maxsize=10_000)
        self._connect_attempted = asyncio.Event()
        self._client = ReconnectingClient(
            broker,
            client_id=f"rhostream:rivals:{secrets.token_hex(4)}",
            subscriptions=[(f"{prefix}/+/owner", 0)],
            on_messages=self._handle_messages,
            on_state_change=self._connect_attempted.set,
            max_payload_bytes=4096,
        )

    async def run(self, owner: AgentOwner) -> None:
        responder = asyncio.create_task(self._respond_to_queries(owner))
        try:
            with suppress(AccessDeniedError):  # the agents' connections report it
                await self._client.run()
        finally:
            responder.cancel()
            self._connect_attempted.set()

    async def check_ownership(self, agent: str, uptime_seconds: float) -> None:
        """Raise `OwnershipConflictError` if another service runs `agent`.

        If two services connect simultaneously, the evicted one detects it when it reconnects.
        """
        await self._connect_attempted.wait()
        connection = self._client.connection
        if connection is None or self._client.error_message:
            return
        query = self._sent_queries[agent] = _Query()
        try:
            with suppress(TimeoutError, aiomqtt.MqttError):
                async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS):
                    await connection.subscribe(
                        topics.Topics(self._prefix, agent).get_topic("status")
                    )
                    self._send_message(
                        agent, {"question": query.token, "seniority": uptime_seconds}
                    )
                    await query.completed.wait()
        finally:
            del self._sent_queries[agent]
        if query.response is not None:
            raise self._build_conflict_error(agent, query.response)

    def _build_conflict_error(self, agent: str, peer: dict[str, Any]) -> OwnershipConflictError:
        return OwnershipConflictError(
            f"another service (process {format_value(peer.get('pid'))} on "
            f"{format_value(peer.get('host'))}) "
            f"already has an agent {agent!r} at {self._broker}, with another store. Stop one of "
            "the two, set different --prefix values, or let them share a PostgreSQL store."
        )

    def _handle_messages(self, messages: list[Message]) -> None:
        for message in messages:
            agent, kind, _ = topics.split_topic(self._prefix, message.topic)
            with suppress(Refusal, asyncio.QueueFull):
                if isinstance(content := payloads.decode_payload(message.payload), dict):
                    self._handle_content(agent, kind, content)

    def _handle_content(self, agent: str, kind: str, content: dict[str, Any]) -> None:
        query = self._sent_queries.get(agent)
        if query is None:
            if type(content.get("question")) is str and type(content.get("seniority")) is float:
                self._received_queries.put_nowait((agent, content))
        elif kind == "status":
            query.is_online = content.get("online") is True
        elif content.get("answer") == query.token:
            query.response = content
            query.completed.set()
        elif content.get("question") == query.token and not query.is_online:
            query.completed.set()

    async def _respond_to_queries(self, owner: AgentOwner) -> None:
        while True:
            agent, query = await self._received_queries.get()
            uptime_seconds = await owner.get_uptime_seconds(agent)
            if uptime_seconds is None:
                continue
            if query["seniority"] > uptime_seconds:  # the peer's response to our query timed out
                owner.surrender_agent(agent, self._build_conflict_error(agent, query))
            else:
                self._send_message(agent, {"answer": query["question"]})

    def _send_message(self, agent: str, content: dict[str, Any]) -> None:
        topic = topics.Topics(self._prefix, agent).get_topic("owner")
        sender = {"host": socket.gethostname(), "pid": os.getpid()}
        self._client.publish_message(
            topic, payloads.encode_payload(content | sender, use_msgpack=False)
        )
