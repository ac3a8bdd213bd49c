"""Accumulation of the events and transitions of one commit."""

from collections.abc import Mapping, Sequence

from rhostream.core.events import Event, LogEntry, TransitionsEvent
from rhostream.core.run_checksums import compute_row_checksum, pack_checksums
from rhostream.core.state import AgentState
from rhostream.protocol.transitions import SequencePosition
from rhostream_agents.notices import Notice
from rhostream_agents.transitions import ACTOR, FIRST, UNREWARDED, Transition, Transitions


class Commit:
    """A log entry under construction. Adding an event changes the state, so there is no abort."""

    def __init__(self, state: AgentState, time: float) -> None:
        self._state = state
        self.time = time
        self.events: list[Event] = []
        self.row_count = 0
        self.notices: list[Notice] = []
        self._batches: list[Transitions] = []
        self._taken_batch_count = 0
        self._unbatched_rows: list[Transition] = []

    def add_rows(
        self, source: str, rows: list[Transition], position: SequencePosition | None
    ) -> bool:
        """Add consecutive rows, or one row at `position`. Return False for a duplicate."""
        run, seq = position or (None, 0)
        checksums = {} if run is None else compute_row_checksum(rows[0], seq)
        if run is not None and not self._state.deduplicator.get_window(source, run).find_new_ranges(
            seq, seq + 1
        ):
            self._state.deduplicator.verify_content(source, run, checksums)
            return False
        rewarded_count = len(rows)
        is_guarded = None
        for row in rows:
            if row.flags:
                rewarded_count -= bool(row.flags & UNREWARDED)
                is_guarded = True if row.flags & ACTOR else is_guarded
        packed = pack_checksums(checksums) if checksums else b""
        event = TransitionsEvent(source, len(rows), run, seq, rewarded_count, is_guarded, packed)
        self.add_event(event, rows)
        return True

    def add_batch(
        self,
        source: str,
        batch: Transitions,
        position: SequencePosition | None,
        forfeited_count: int = 0,
        checksums: Mapping[int, int] = frozendict(),
    ) -> int:
        """Take ownership of `batch`, and return the number of rows that are not duplicates."""
        run, seq = position or (None, 0)
        new_ranges = [(0, len(batch))]
        if run is not None:
            window = self._state.deduplicator.get_window(source, run)
            new_ranges = window.find_new_ranges(seq, seq + len(batch))
        for start, end in new_ranges:
            rows = batch if end - start == len(batch) else batch[start - seq : end - seq]
            # The first batch of each SDK run resets whether the source has a baseline.
            is_guarded = True if rows.has_flag(ACTOR) else False if start == 0 else None
            rewarded_count = len(rows) - len(rows.find_flagged_rows(UNREWARDED))
            packed = pack_checksums({s: c for s, c in checksums.items() if start <= s < end})
            event = TransitionsEvent(
                source, len(rows), run, start, rewarded_count, is_guarded, packed
            )
            self.add_event(event, rows, forfeited_count * (start == seq))
        return sum(end - start for start, end in new_ranges)

    def add_event(
        self, event: Event, rows: Sequence[Transition] | Transitions = (), forfeited_count: int = 0
    ) -> None:
        """Admit `event`. `forfeited_count` learner steps were lost, unrecorded, before `rows`."""
        stream, is_first, ended_streams = self._state.admit_event(event, self.time)
        if forfeited_count or ended_streams:
            self.notices.append(Notice(self.row_count, forfeited_count, list(ended_streams), None))
        if isinstance(rows, Transitions):
            self._flush_rows()
            rows.stream[:] = stream
            if is_first:
                rows.set_flag(0, FIRST)
            self._batches.append(rows)
        elif rows:
            for row in rows:
                row.stream = stream
            rows[0].flags |= FIRST * is_first
            self._unbatched_rows += rows
        self.row_count += event.row_count
        if not (self.events and _merge_events(self.events[-1], event)):
            self.events.append(event)

    def take_new_rows(self) -> Transitions:
        """Return the rows added since the last call, to be learned before the commit ends."""
        self._flush_rows()
        batches = self._batches[self._taken_batch_count :]
        self._taken_batch_count = len(self._batches)
        return Transitions.from_batches(batches)

    def _flush_rows(self) -> None:
        if self._unbatched_rows:
            action_count = self._state.settings.spaces.actions.size
            self._batches.append(Transitions.from_rows(self._unbatched_rows, action_count))
            self._unbatched_rows = []

    def build_entry(self) -> LogEntry:
        spaces = self._state.settings.spaces
        self._flush_rows()
        return LogEntry(
            time=self.time,
            first_row=self._state.history.row_count,
            spaces_fingerprint=spaces.fingerprint,
            is_frozen=self._state.agent.is_frozen,
            events=self.events,
            notices=self.notices,
            transitions=Transitions.from_batches(
                self._batches or [Transitions.create_empty(len(spaces.fields))]
            ),
        )


def _merge_events(last: Event, event: Event) -> bool:
    """Merge `event` into `last` if replaying the result is equivalent. Return True if merged."""
    if (
        type(last) is not TransitionsEvent
        or type(event) is not TransitionsEvent
        or last.source != event.source
    ):
        return False
    if last.run != event.run or (event.run is not None and last.seq + last.row_count != event.seq):
        return False
    last.row_count += event.row_count
    last.rewarded_count += event.rewarded_count
    last.is_guarded = last.is_guarded if event.is_guarded is None else event.is_guarded
    last.checksums += event.checksums
    return True
