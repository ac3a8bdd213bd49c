"""The retained report of the actor and the advantage, for Home Assistant and similar clients."""

import time
from collections.abc import Callable

import orjson

from rhostream.core.state import AgentState
from rhostream.core.tick_actions import get_successor
from rhostream.protocol.topics import REPORT
from rhostream.reporting.status import Status
from rhostream.server.agent_connection import AgentConnection
from rhostream.server.discovery import ENTITIES, build_discovery_messages

MAX_ENTITY_STATE_LENGTH = 255  # Home Assistant's limit
TOTAL_PUBLISH_TIME_FRACTION = 0.02
MAX_REPORT_DELAY_SECONDS = 30


class ReportPublisher:
    """`stored_prefix` is the discovery prefix that the agent had before a restart."""

    def __init__(
        self,
        connection: AgentConnection,
        get_status: Callable[[], Status],
        stored_prefix: str | None,
    ) -> None:
        self._connection = connection
        self._get_status = get_status
        self._discovery_messages = self._build_discovery_messages(stored_prefix)
        self._last_payload = b""
        self._was_handed_back = False
        self._next_report_time = 0.0

    def publish_discovery(self, prefix: str | None) -> None:
        """Publish the entities under `prefix`, and delete any others with an empty message."""
        messages = self._build_discovery_messages(prefix)
        for topic, payload in (dict.fromkeys(self._discovery_messages, b"") | messages).items():
            self._connection.client.publish_message(topic, payload, retain=True)
        self._discovery_messages = messages
        self._last_payload = b""

    def publish_report(self, state: AgentState, agent_count: int) -> None:
        """Publish the report if it has changed.

        An agent has no report until it has had entities, a binding, a baseline or a hand-back.
        """
        now = time.monotonic()
        is_handed_back = state.control.is_suspended
        has_readers = self._discovery_messages or self._last_payload or state.settings.binding
        if not (has_readers or is_handed_back or state.agent.guard.has_baseline):
            return
        is_throttled = self._last_payload and now < self._next_report_time
        if is_throttled and is_handed_back == self._was_handed_back:
            return
        status = vars(self._get_status()) | {"learner": "OFF" if is_handed_back else "ON"}
        report = {key: status[key] for key in ENTITIES}
        report["reason"] = report["reason"] and report["reason"][:MAX_ENTITY_STATE_LENGTH]
        report["successor"] = get_successor(state)
        payload = orjson.dumps(report, option=orjson.OPT_SERIALIZE_NUMPY)
        if payload != self._last_payload:
            self._connection.client.publish_message(
                self._connection.topics.get_topic(REPORT), payload, retain=True
            )
        self._last_payload = payload
        self._was_handed_back = is_handed_back
        delay_seconds = (time.monotonic() - now) * agent_count / TOTAL_PUBLISH_TIME_FRACTION
        self._next_report_time = now + min(delay_seconds, MAX_REPORT_DELAY_SECONDS)

    def _build_discovery_messages(self, prefix: str | None) -> dict[str, bytes]:
        return build_discovery_messages(prefix, self._connection.topics) if prefix else {}
