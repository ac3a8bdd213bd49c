"""The bookkeeping that release 0.1.0 did for each record of its log, apart from learning."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rhostream.storage.migrations.v1_to_v2.decoding import ACTOR_FLAGS, PlainMap, Step, read_steps
from rhostream.storage.migrations.v1_to_v2.guard import GuardAccount

TRANSITIONS_RECORD, EVICTION_RECORD, DEVICE_STEP_RECORD = range(3)
MAX_RUNS_PER_SOURCE = 8
MAX_MISSING_RANGES_PER_RUN = 32


class Device(NamedTuple):
    """A device's last step."""

    time: float
    interval_seconds: float
    state: Any
    action: int | None  # None after the end of an episode
    probability: float | None
    actor_flags: int
    answers: tuple[Any, ...]


@dataclass
class Source:
    # By run, the oldest first: the next seq, and the missing ranges below it.
    runs: dict[str, tuple[int, tuple[tuple[int, int], ...]]] = field(default_factory=dict)
    transition_count: int = 0
    last_seen: float = 0.0
    device: Device | None = None
    has_baseline: bool = False

    def set_device(self, stored: tuple[Any, ...]) -> None:
        self.device = Device(*stored)
        self.has_baseline |= bool(self.device.actor_flags)

    def advance_run(self, run: str, seq: int, row_count: int) -> None:
        """Mark `row_count` transitions from `seq` on as received."""
        next_seq, ranges = self.runs.pop(run, (0, ()))
        if seq > next_seq:
            ranges = (*ranges, (next_seq, seq))
        elif seq < next_seq:  # late transitions fill part of a missing range
            parts = [
                part
                for start, end in ranges
                for part in ((start, min(end, seq)), (max(start, seq + row_count), end))
            ]
            ranges = tuple((start, end) for start, end in parts if start < end)
        self.runs[run] = max(next_seq, seq + row_count), ranges[-MAX_MISSING_RANGES_PER_RUN:]
        if len(self.runs) > MAX_RUNS_PER_SOURCE:
            del self.runs[next(iter(self.runs))]


class StreamUpdate(NamedTuple):
    """The learner's input from one record."""

    source: str
    stream: int
    breaks_stream: bool  # `steps`, and any later steps, do not follow the source's previous step
    steps: list[Step]


class Ledger:
    """All of an agent's state except its learner and its reward statistics."""

    def __init__(self, snapshot: PlainMap, position: int) -> None:
        self.position = position
        self.transition_count: int = snapshot["agent"]["tally"]["count"]
        self.missing_count: int = snapshot["missing"]
        self.last_time: float | None = snapshot["last_time"]
        self.guard = GuardAccount(snapshot["agent"]["guard"], snapshot["settings"])
        self.sources: dict[str, Source] = {}  # the least recently seen first
        for source_name, (runs, transition_count, last_seen, device) in snapshot["sources"].items():
            self.sources[source_name] = Source(runs, transition_count, last_seen)
            if device:
                self.sources[source_name].set_device(device)
        # Format 2 numbers the streams. An evicted source keeps its number until the log ends.
        self.streams = {source_name: number for number, source_name in enumerate(self.sources)}

    def apply_entry(self, time: float, records: Iterable[tuple[Any, ...]]) -> list[StreamUpdate]:
        self.position += 1
        return [self._apply_record(time, record) for record in records]

    def _apply_record(self, time: float, record: tuple[Any, ...]) -> StreamUpdate:
        kind, source_name, run, seq, body, forfeited_count = record
        stream = self.streams.setdefault(source_name, len(self.streams))
        source = self.sources.pop(source_name, None) or Source()
        if kind == EVICTION_RECORD:
            self.guard.remove_source(source_name)
            return StreamUpdate(source_name, stream, breaks_stream=True, steps=[])

        self.sources[source_name] = source
        source.last_seen = time
        breaks_stream = False
        if kind == DEVICE_STEP_RECORD:
            body, breaks_stream, device = body
            source.set_device(device)
            self.guard.is_engaged |= source.has_baseline
        if steps := read_steps(body):
            source.transition_count += len(steps)
            source.has_baseline |= any(step.flags & ACTOR_FLAGS for step in steps)
            self.transition_count += len(steps)
            self.last_time = time
        if run is not None:
            next_seq, _ = source.runs.get(run, (0, ()))
            breaks_stream = seq != next_seq or next(reversed(source.runs), run) != run
            self.missing_count += max(0, seq - next_seq)
            source.advance_run(run, seq, len(steps))
        self.guard.forfeit_steps(forfeited_count)
        self.guard.add_steps(source_name, steps)
        return StreamUpdate(source_name, stream, breaks_stream, steps)
