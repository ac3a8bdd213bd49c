"""Error replies to messages that are addressed to an agent that no service runs.

MQTT cannot subscribe to all topics except some, so this receives every agent's traffic a second
time. To bound that cost, it unsubscribes for a second whenever it has exceeded its rate limit.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress

import aiomqtt

from rhostream.core.refusals import RECENT_SECONDS, RefusalStatistics
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import AccessDeniedError, ReconnectingClient
from rhostream.protocol import payloads, topics
from rhostream.protocol.payloads import Message
from rhostream.protocol.sensor_payloads import get_value_at_path, parse_sensor_payload
from rhostream.reporting.health_issues import HealthIssue, IssueKind, create_issue
from rhostream.server.rejection_logger import RejectionLogger
from rhostream_agents.settings import format_suggestion

MAX_MESSAGES_PER_SECOND = 1000
MAX_BYTES_PER_SECOND = 1_000_000
MAX_REMOTE_AGENTS = 10_000


class UnknownAgentMonitor:
    def __init__(
        self,
        broker: BrokerConfig,
        prefix: str,
        agents: Collection[str],
        set_aside: Collection[str],
        get_time: Callable[[], float],
    ) -> None:
        self.rejections = RefusalStatistics()
        self._get_time = get_time
        self._prefix = prefix
        self._agents = agents
        self._set_aside = set_aside
        self._online_agents: set[str] = set()
        self._topic_filters = [f"{prefix}/+/transitions/+", f"{prefix}/+/step/+"]
        self._budget = 1.0  # the unused fraction of this second's rate limit
        self._budget_exhausted = asyncio.Event()
        self.client = ReconnectingClient(
            broker,
            client_id=f"rhostream:unknown:{secrets.token_hex(4)}",
            subscriptions=[(topic, 0) for topic in [f"{prefix}/+/status", *self._topic_filters]],
            on_messages=self._handle_messages,
            on_state_change=lambda: None,
            max_payload_bytes=4096,
        )

    async def run(self) -> None:
        # An ACL may allow only the configured agents' topics, whose connections report errors.
        with suppress(AccessDeniedError):
            rate_limiter = asyncio.create_task(self._limit_rate())
            try:
                await self.client.run()
            finally:
                rate_limiter.cancel()
        self.client.error_message = None

    def get_issues(self) -> list[HealthIssue]:
        """Return an issue for each unknown name that was addressed recently."""
        since = self._get_time() - RECENT_SECONDS
        latest_rejections = {
            rejection.message: rejection
            for rejection in self.rejections.recent_records[::-1]
            if rejection.time > since
        }
        return [
            create_issue(
                IssueKind.UNKNOWN_AGENT,
                f"{rejection.source!r} sends to the wrong {rejection.message}",
            )
            for rejection in latest_rejections.values()
        ]

    def _handle_messages(self, messages: list[Message]) -> None:
        for message in messages:
            agent, kind, source = topics.split_topic(self._prefix, message.topic)
            if kind == "status":
                if get_value_at_path(parse_sensor_payload(message.payload), "online") is not True:
                    self._online_agents.discard(agent)
                elif len(self._online_agents) < MAX_REMOTE_AGENTS:
                    self._online_agents.add(agent)
                continue
            self._budget -= 1 / MAX_MESSAGES_PER_SECOND + message.size / MAX_BYTES_PER_SECOND
            is_served = agent in self._agents or agent in self._online_agents
            is_served &= agent not in self._set_aside
            if (
                not (is_served or message.retained)
                and topics.is_valid_level(agent)
                and topics.is_valid_level(source)
            ):
                self._reject_message(agent, source, message.payload)
        if self._budget < 0:
            self._budget_exhausted.set()

    def _reject_message(self, agent: str, source: str, payload: bytes) -> None:
        hint = format_suggestion(agent, self._agents) if self._budget > 0 else ""
        if agent in self._set_aside:
            hint = ", because it is set aside; /readyz says why"
        error = Refusal(
            RefusalReason.UNKNOWN_AGENT, f"agent: {format_value(agent)} is not served{hint}"
        )
        reply = self.rejections.record_refusal(error, source, self._get_time(), transition_count=0)
        topic = topics.Topics(self._prefix, agent).get_topic("error", source)
        self.client.publish_message(
            topic, payloads.encode_payload(reply, payloads.is_msgpack(payload))
        )

    async def _limit_rate(self) -> None:
        rejection_logger = RejectionLogger("service", self.rejections)
        while True:
            self._budget = 1.0
            self._budget_exhausted.clear()
            with suppress(TimeoutError, aiomqtt.MqttError):
                async with asyncio.timeout(1):
                    await self._budget_exhausted.wait()
                if connection := self.client.connection:
                    await connection.unsubscribe(self._topic_filters)
                    await asyncio.sleep(1)
                    await connection.subscribe([(topic, 0) for topic in self._topic_filters])
            rejection_logger.log_new_rejections(time.monotonic())
