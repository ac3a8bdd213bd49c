"""The state of the service, as inferred from its latest messages."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rhostream.errors import RhostreamError
from rhostream.limits import LEASE_SECONDS

ACK_TIMEOUT_SECONDS = 1.0


class TimedLease(NamedTuple):
    steps: int = 0
    share: float = 0.0
    expiry_time: float = 0.0


class UnknownAgentReply(NamedTuple):
    time: float
    message: str


@dataclass(slots=True)
class ServiceState:
    has_attempted_contact: bool = False  # retained messages may arrive before the first attempt
    is_responsive: bool = False  # assumed after connecting, until there is contrary evidence
    is_online: bool = False  # according to the status topic
    has_replied: bool = False  # since the broker or the service last connected
    probe_time: float = 0.0  # when to send a probe if no ack has arrived
    progress_time: float = field(default_factory=time.monotonic)  # latest confirmation or download
    initial_seq: int | None = None  # `next` in the first ack
    lease: TimedLease = field(default_factory=TimedLease)
    unknown_agent: UnknownAgentReply | None = None  # the first such reply since the last ack
    failure: RhostreamError | None = None  # to raise in the caller's thread

    def record_ack(self, ack: dict[str, Any], now: float) -> None:
        if "lease" in ack:
            self.lease = TimedLease(ack["lease"], ack["share"], now + LEASE_SECONDS)
        self.has_replied = True
        self.unknown_agent = None
        if self.initial_seq is None:
            self.initial_seq = ack["next"]
        self.is_responsive = True
        self.postpone_probe()

    def postpone_probe(self) -> None:
        self.probe_time = time.monotonic() + ACK_TIMEOUT_SECONDS
