"""The records of the log. An entry is one commit: its events and their transitions."""

from collections.abc import Mapping
from dataclasses import dataclass

from rhostream.controller.gaps import Gap
from rhostream.controller.tick_controller import Tick
from rhostream.protocol.imports import StepIds
from rhostream_agents.notices import Notice
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import State, Transitions


class _Event(Schema, array_like=True):
    source: str
    row_count: int  # each event covers the next rows of the entry's transitions


class TransitionsEvent(_Event, tag=0):
    """Consecutive transitions from one source."""

    run: str | None
    seq: int
    rewarded_count: int  # the number of rows that have a reward
    is_guarded: bool | None  # whether the source provides a baseline; None if unknown
    checksums: bytes = b""  # packed (seq, checksum) pairs for a sample of the rows


class StepResponse(Schema, array_like=True):
    id: str | int | None
    checksum: int  # the CRC-32 of the request's payload
    action: int | None  # None once an episode has ended
    probability: float | None


class DeviceStepEvent(_Event, tag=1):
    """A device's step request. Its rows are the outcome of the previous action."""

    rewarded_count: int
    state: State  # empty if a reading was missing or invalid
    actor_flags: int
    response: StepResponse


class TimeoutEvent(_Event, tag=2):
    """A source timed out before it reported the outcome of an action or a lease."""


class EvictionEvent(_Event, tag=3):
    """A source was evicted to stay within `max_sources`."""


class TickEvent(_Event, tag=4):
    """A tick of a bound agent's clock. Its row is the outcome of the previous tick."""

    tick: Tick
    cost_inputs: Mapping[str, float]  # the inputs that this row's cost was computed from
    gap: Gap | None


class SwitchEvent(_Event, tag=5):
    """Control was switched between the baseline and the learner."""

    is_suspended: bool


class ImportEvent(_Event, tag=6):
    """Steps of a recorded log."""

    log: str
    steps: StepIds
    inputs: dict[str, bytes]  # the columns that the costs were computed from


type Event = (
    TransitionsEvent
    | DeviceStepEvent
    | TimeoutEvent
    | EvictionEvent
    | TickEvent
    | SwitchEvent
    | ImportEvent
)


class RhoEstimate(Schema, array_like=True):
    """An estimate of rho, logged because a planner's depends on more than the transitions."""

    value: float  # each field is NaN if it is unavailable
    low: float
    high: float


@dataclass(slots=True)
class LogEntry:
    time: float
    first_row: int  # the number of earlier rows in the agent's log
    spaces_fingerprint: int
    is_frozen: bool  # the transitions were counted, but not learned
    events: list[Event]
    notices: list[Notice]
    transitions: Transitions
    rho: RhoEstimate | None = None  # the estimate before this entry, if it begins a timeline point

    def get_row_sources(self) -> list[str]:
        """Return the source of each row."""
        return [event.source for event in self.events for _ in range(event.row_count)]
