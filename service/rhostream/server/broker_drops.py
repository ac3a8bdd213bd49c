"""The broker's count of messages that it dropped after acknowledging their publishers.

Nothing else reveals the loss of messages that have no `seq`. Mosquitto counts them for all its
clients together, and publishes the count every 10 seconds.
"""

import logging
import math
import secrets
import time
from contextlib import suppress

from rhostream.core.refusals import RECENT_SECONDS
from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import AccessDeniedError, ReconnectingClient
from rhostream.protocol.payloads import Message
from rhostream.reporting.health_issues import HealthIssue, IssueKind, create_issue

logger = logging.getLogger(__name__)

DROP_COUNT_TOPIC = "$SYS/broker/publish/messages/dropped"
DROPPED_MESSAGE_TEMPLATE = (
    "the broker has dropped {:,} messages since it started, and any that were for an agent are lost"
)


class BrokerDropMonitor:
    """Uses a separate connection, since some brokers close one that subscribes to $SYS."""

    def __init__(self, broker: BrokerConfig) -> None:
        self.count: int | None = None
        self._last_increase_time = -math.inf
        self._client = ReconnectingClient(
            broker,
            client_id=f"rhostream:drops:{secrets.token_hex(4)}",
            subscriptions=[(DROP_COUNT_TOPIC, 0)],
            on_messages=self._handle_messages,
            on_state_change=lambda: None,
            max_payload_bytes=18,
            max_backoff_seconds=60,
        )

    async def run(self) -> None:
        with suppress(AccessDeniedError):
            await self._client.run()

    def get_issues(self) -> list[HealthIssue]:
        """Return an issue if `count` increased recently. A nonzero first value is an increase."""
        is_recent = self.count and time.monotonic() < self._last_increase_time + RECENT_SECONDS
        if not is_recent:
            return []
        message = DROPPED_MESSAGE_TEMPLATE.format(self.count)
        return [create_issue(IssueKind.BROKER_DROPPING, message)]

    def _handle_messages(self, messages: list[Message]) -> None:
        if messages[-1].payload.isdigit():
            previous_count = self.count
            self.count = int(messages[-1].payload)
            if self.count not in (0, previous_count):
                self._last_increase_time = time.monotonic()
                logger.warning(
                    "%s; raise its max_queued_messages", DROPPED_MESSAGE_TEMPLATE.format(self.count)
                )
