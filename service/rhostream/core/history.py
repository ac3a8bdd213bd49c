"""Bookkeeping for the retained part of an agent's log, and the spaces of its rows."""

from typing import Any

import msgspec

from rhostream.core.events import LogEntry
from rhostream.spaces.spaces import Spaces
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import BINNED

TRIM_POINT_COUNT = 16  # the log exceeds the setting `history` by about 1 / TRIM_POINT_COUNT
MIN_RETAINED_EPOCHS = 4  # epochs without rows are needed to convert in-flight batches


class LogOffset(Schema, array_like=True):
    """A position after which the log can be cut, with the number of rows up to it."""

    position: int
    row_count: int


class SchemaEpoch(Schema):
    """Consecutive rows with the same spaces and step length, up to the next epoch."""

    first_row: int
    fingerprint: int
    spaces: dict[str, Any]
    step_seconds: float | None = msgspec.field(default=None, name="every")  # None if unbound


class History(Schema):
    """The extent of the log. Rows count transitions since the first; positions count entries."""

    position: int  # the last entry's position
    row_count: int = msgspec.field(name="rows")
    first_row: int  # the oldest retained row
    start: LogOffset  # entries up to this offset can be deleted
    trim_points: list[LogOffset] = msgspec.field(name="marks")  # the candidates for a later `start`
    epochs: list[SchemaEpoch] = msgspec.field(name="eras")
    binned_end_row: int = msgspec.field(name="binned_until")  # no later row was sent as bin indices
    unlogged_count: int = msgspec.field(name="unlogged")  # rows learned before the history existed
    # The number of trailing entries without rows, such as ticks during a sensor fault.
    empty_entry_count: int = msgspec.field(default=0, name="empty_entries")

    @classmethod
    def create_empty(cls, position: int = 0, unlogged_count: int = 0) -> History:
        return cls(
            position=position,
            row_count=0,
            first_row=0,
            start=LogOffset(position, 0),
            trim_points=[],
            epochs=[],
            binned_end_row=0,
            unlogged_count=unlogged_count,
        )

    def begin_epoch(self, spaces: Spaces, step_seconds: float | None) -> None:
        """Start a new epoch, unless `spaces` and `step_seconds` are unchanged."""
        last = self.epochs[-1] if self.epochs else None
        if last and last.fingerprint == spaces.fingerprint and last.step_seconds == step_seconds:
            return
        epoch = SchemaEpoch(self.row_count, spaces.fingerprint, spaces.to_settings(), step_seconds)
        self.epochs = [*self.epochs, epoch]

    def add_entry(self, entry: LogEntry, max_rows: int) -> None:
        """Account for an appended `entry`. `max_rows` is the setting `history`."""
        self.position += 1
        if not len(entry.transitions):
            self.empty_entry_count += 1
            return
        self.row_count += len(entry.transitions)
        self.empty_entry_count = 0
        if entry.transitions.has_flag(BINNED):
            self.binned_end_row = self.row_count
        last = self.trim_points[-1] if self.trim_points else self.start
        if TRIM_POINT_COUNT * (self.row_count - last.row_count) >= max_rows:
            self.trim_points.append(LogOffset(self.position, self.row_count))
        self.trim_rows(max_rows)

    def drop_empty_entries(self) -> None:
        """Shorten the log by its last entries without rows, which a snapshot makes redundant."""
        self.position -= self.empty_entry_count
        self.empty_entry_count = 0

    def trim_rows(self, max_rows: int) -> None:
        """Advance the start of the history so that at most `max_rows` rows are retained."""
        self.first_row = max(self.first_row, self.row_count - max_rows)
        while self.trim_points and self.trim_points[0].row_count <= self.first_row:
            self.start = self.trim_points.pop(0)
        while len(self.epochs) > MIN_RETAINED_EPOCHS and self.epochs[1].first_row <= self.first_row:
            self.epochs = self.epochs[1:]

    def find_epoch(self, row: int) -> SchemaEpoch:
        return next(epoch for epoch in reversed(self.epochs) if epoch.first_row <= row)

    def get_retained_epochs(self) -> list[tuple[SchemaEpoch, int]]:
        """Return each epoch that has retained rows, with the number of those rows."""
        end_rows = [*(epoch.first_row for epoch in self.epochs[1:]), self.row_count]
        return [
            (epoch, row_count)
            for epoch, end_row in zip(self.epochs, end_rows, strict=True)
            if (row_count := end_row - max(epoch.first_row, self.first_row)) > 0
        ]

    def create_snapshot(self) -> History:
        return msgspec.structs.replace(self, trim_points=list(self.trim_points))
