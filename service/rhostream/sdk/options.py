"""The validated arguments of `connect`."""

from dataclasses import dataclass

from rhostream.core.decisions import RewardTimeoutConfig
from rhostream.mqtt.broker import BrokerConfig
from rhostream.protocol.topics import Topics


@dataclass(frozen=True, slots=True)
class ConnectionOptions:
    broker: BrokerConfig
    topics: Topics
    source: str | None  # None derives it from the run
    run: str | None  # None generates a random name
    waits_for_policy: bool
    timeout_seconds: float
    buffer_size: int
    drops_when_full: bool
    reward_timeouts: RewardTimeoutConfig
    is_seeded: bool
