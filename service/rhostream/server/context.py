"""The resources that all workers of a service share."""

from collections.abc import Awaitable, Callable, Sized
from dataclasses import dataclass, field
from pathlib import Path

from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import ReconnectingClient
from rhostream.server.clock import Clock
from rhostream.server.step_priority import StepPriority
from rhostream.storage.committer import Committer
from rhostream.storage.store import Store


@dataclass(frozen=True, kw_only=True)
class WorkerContext:
    broker: BrokerConfig
    prefix: str
    max_packet_bytes: int
    committer: Committer
    backup_directory: Path
    open_store: Callable[[], Store]  # a second connection, so that a long read delays no commit
    agents: Sized  # all configured agents; a reload changes it in place
    record_commit_seconds: Callable[[float], None]
    on_connection_change: Callable[[ReconnectingClient], None]
    check_ownership: Callable[[str, float], Awaitable[None]]  # takes an agent's name and uptime
    clock: Clock
    step_priority: StepPriority = field(default_factory=StepPriority)
