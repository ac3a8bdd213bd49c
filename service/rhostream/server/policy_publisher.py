"""Publication of an agent's policy and online status."""

import time
from collections.abc import Sized
from typing import Any, NamedTuple

from rhostream import limits
from rhostream.core.state import AgentState
from rhostream.protocol import payloads, policies
from rhostream.protocol.policies import PolicyMessage
from rhostream.server.agent_connection import AgentConnection
from rhostream.server.policy_parts import PolicyParts
from rhostream_agents.learner import PlanType

MAX_POLICY_BYTES_PER_SECOND = 200_000
TOTAL_PUBLISH_TIME_FRACTION = 0.02
MAX_CPU_DELAY_SECONDS = 30
HEARTBEAT_SECONDS = 10
# A plan is overdue once late by `MIN_OVERDUE_TRANSITIONS` and transition count / `OVERDUE_DIVISOR`.
MIN_OVERDUE_TRANSITIONS = 25
OVERDUE_DIVISOR = 10


class _Publication(NamedTuple):
    revision: int = -1  # the agent's revision at the last publication
    next_time: float = 0.0


class PolicyPublisher:
    """Publishes the retained `policy` and `status` messages, and builds the policy for an `ack`."""

    def __init__(self, state: AgentState, connection: AgentConnection, agents: Sized) -> None:
        self._state = state
        self._connection = connection
        self._agents = agents
        self._parts = PolicyParts()
        self._feed = policies.PolicyFeed(
            state.settings.spaces, state.policy_view.get_policy(), state.agent.problem.ranges
        )
        self._feed_revision = state.agent.revision
        self._last_policy = _Publication()
        self._last_status = _Publication()

    def get_policy_update(self, since: int | None) -> dict[str, Any]:
        """Return the policy message for a source that has the version `since`."""
        self._update_feed()
        content, _ = self._fit_into_packet(self._build_message(since))
        return content

    def get_policy_part(self, reader: str, offset: int) -> dict[str, Any]:
        if offset == 0:
            self._update_feed()
        version = self._feed.version
        return self._parts.get_part(reader, offset, version, self._encode_policy, time.monotonic())

    def publish_changes(self, force: bool = False) -> None:
        """Publish the policy and the status if they are due. A large policy is due less often."""
        now = time.monotonic()
        revision = self._state.agent.revision
        self._parts.expire_idle_downloads(now)
        if force or (self._last_policy.revision != revision and now >= self._last_policy.next_time):
            self._update_feed()
            content, size_bytes = self._fit_into_packet(self._build_message(None))
            self._publish_retained("policy", payloads.encode_payload(content, use_msgpack=True))
            cpu_delay = (time.monotonic() - now) * len(self._agents) / TOTAL_PUBLISH_TIME_FRACTION
            bandwidth_delay = size_bytes / MAX_POLICY_BYTES_PER_SECOND
            delay = max(bandwidth_delay, min(cpu_delay, MAX_CPU_DELAY_SECONDS))
            self._last_policy = _Publication(revision, now + delay)
        if force or self._last_status.revision != revision or now >= self._last_status.next_time:
            self.publish_status(is_online=True)
            self._last_status = _Publication(revision, now + HEARTBEAT_SECONDS)

    def publish_status(self, is_online: bool) -> None:
        status = {
            "online": is_online,
            "rho": self._state.policy_view.get_estimate().rho,
            "transitions": self._state.agent.statistics.transition_count,
        }
        self._publish_retained("status", payloads.encode_payload(status, use_msgpack=False))

    def _publish_retained(self, kind: str, payload: bytes) -> None:
        self._connection.client.publish_message(
            self._connection.topics.get_topic(kind), payload, retain=True
        )

    def _update_feed(self) -> None:
        agent = self._state.agent
        if self._feed_revision != agent.revision:
            self._feed.update_policy(self._state.policy_view.get_policy(), agent.problem.ranges)
            self._feed_revision = agent.revision

    def _build_message(self, since: int | None) -> PolicyMessage:
        """Return the message for the feed's version, which `_update_feed` brings up to date."""
        agent = self._state.agent
        message = self._feed.build_message(
            agent.config.mode, agent.statistics.transition_count, since
        )
        tolerance = max(
            MIN_OVERDUE_TRANSITIONS, agent.statistics.transition_count // OVERDUE_DIVISOR
        )
        message.overdue = bool(
            not agent.is_frozen
            and agent.planning.get_steps_until_due(PlanType.BEHAVIOR) < -tolerance
        )
        message.handed_back = self._state.control.is_suspended
        return message

    def _encode_policy(self) -> bytes:
        return payloads.encode_payload(self._build_message(None).to_dict(), use_msgpack=True)

    def _fit_into_packet(self, message: PolicyMessage) -> tuple[dict[str, Any], int]:
        """Return `message`, or a notice if it exceeds the packet limit, and `message`'s size."""
        max_bytes = self._connection.client.packet_size_limit - limits.PACKET_OVERHEAD_BYTES
        content = message.to_dict()
        size_bytes = message.array_bytes
        if size_bytes <= max_bytes:
            size_bytes = len(payloads.encode_payload(content, use_msgpack=True))
        if size_bytes > max_bytes:
            content = policies.build_notice(message.version)
        return content, size_bytes
