"""The encoding of snapshots and log entries in the current format: msgpack behind a checksum."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from rhostream.core.events import Event, LogEntry, RhoEstimate
from rhostream.storage.checksums import CorruptDataError, add_checksum, verify_checksum
from rhostream_agents import schemas
from rhostream_agents.notices import Notice
from rhostream_agents.transitions import (
    COLUMN_DTYPES,
    Array,
    Transitions,
    are_states_chained,
    rebuild_next_states,
)
lazy from rhostream.core.state import Snapshot

FORMAT_VERSION = 3
MIN_DOWNCAST_ROWS = 64  # for shorter columns, finding a smaller dtype costs more than it saves
_DOWNCAST_RANGES = {
    np.dtype(name): (np.iinfo(name).min, np.iinfo(name).max) for name in ("u1", "<u2", "<i4")
}
_UNSIGNED_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_DTYPE_NAMES = {
    np.dtype(dtype): np.dtype(dtype).str for dtype in [*COLUMN_DTYPES.values(), *_DOWNCAST_RANGES]
}


class SnapshotParts:
    """The format version and then the parts of `snapshot`, each with its checksum.

    The parts are encoded lazily, so the snapshot's arrays must not change during iteration.
    """

    # A dataclass would resolve the annotation, and so load numba in the SDK.
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def __iter__(self) -> Iterator[bytes]:
        version_part = msgspec.msgpack.encode({"format": FORMAT_VERSION})
        return map(add_checksum, chain([version_part], schemas.encode_parts(self.snapshot)))


def decode_snapshot(parts: Iterator[bytes]) -> Any:
    """Return a snapshot as plain data, from the `parts` after the version."""

    def read_part() -> memoryview:
        if (part := next(parts, None)) is None:
            raise CorruptDataError("a part of the snapshot is missing")
        return verify_checksum(part)

    return schemas.decode_parts(read_part)


class StoredColumn(schemas.Schema, array_like=True):
    dtype: str
    width: int | None  # None for a one-dimensional column
    content: bytes  # all rows, or only the first if all rows are equal


class StoredEntry(schemas.Schema, array_like=True):
    """A `LogEntry` with its transitions as compressed columns."""

    time: float
    first_row: int
    spaces_fingerprint: int
    is_frozen: bool
    events: list[Event]
    notices: list[Notice]
    row_count: int
    columns: list[StoredColumn]  # in the order of COLUMN_DTYPES
    rho: RhoEstimate | None
    # If true, only the last next state is stored, and each other is the following row's state.
    is_chained: bool = False


_ENCODER = msgspec.msgpack.Encoder()
_ENTRY_DECODER = msgspec.msgpack.Decoder(StoredEntry)


def pack_entry(entry: LogEntry) -> bytes:
    columns = entry.transitions.get_columns()
    if is_chained := are_states_chained(columns["state"], columns["next_state"]):
        columns["next_state"] = columns["next_state"][-1:]
    stored = StoredEntry(
        time=entry.time,
        first_row=entry.first_row,
        spaces_fingerprint=entry.spaces_fingerprint,
        is_frozen=entry.is_frozen,
        events=entry.events,
        notices=entry.notices,
        row_count=len(entry.transitions),
        columns=list(map(_pack_column, columns.values())),
        rho=entry.rho,
        is_chained=is_chained,
    )
    return add_checksum(_ENCODER.encode(stored))


def unpack_entry(blob: bytes) -> LogEntry:
    try:
        return build_entry(_ENTRY_DECODER.decode(verify_checksum(blob)))
    except msgspec.DecodeError as error:
        raise CorruptDataError(f"an entry of the log cannot be read: {error}") from None


def build_entry(stored: StoredEntry) -> LogEntry:
    columns = zip(stored.columns, COLUMN_DTYPES.values(), strict=True)
    transitions = Transitions(
        *[_unpack_column(column, dtype, stored.row_count) for column, dtype in columns]
    )
    if stored.is_chained:
        transitions.next_state = rebuild_next_states(transitions.state, transitions.next_state[-1:])
    return LogEntry(
        time=stored.time,
        first_row=stored.first_row,
        spaces_fingerprint=stored.spaces_fingerprint,
        is_frozen=stored.is_frozen,
        events=stored.events,
        notices=stored.notices,
        transitions=transitions,
        rho=stored.rho,
    )


def _pack_column(column: Array) -> StoredColumn:
    shape = column.shape
    if shape[0] > 1 and column.size:
        bits = column.view(_UNSIGNED_DTYPES[column.itemsize])  # so that NaN equals NaN
        if bits[-1:].tobytes() == bits[:1].tobytes() and (bits == bits[0]).all():
            column = column[:1]
        elif shape[0] >= MIN_DOWNCAST_ROWS:
            column = _downcast_column(column)
    width = shape[1] if len(shape) > 1 else None
    return StoredColumn(_DTYPE_NAMES[column.dtype], width, column.tobytes())


def _downcast_column(column: Array) -> Array:
    """Return `column` in the smallest integer dtype that converts back to the same bytes."""
    if column.itemsize == 1 or not float(column.item(0)).is_integer():
        return column
    low, high = column.min(), column.max()
    for dtype, (min_value, max_value) in _DOWNCAST_RANGES.items():
        if min_value <= low and high <= max_value and dtype.itemsize < column.itemsize:
            downcast = column.astype(dtype)
            is_lossless = downcast.astype(column.dtype).tobytes() == column.tobytes()
            return downcast if is_lossless else column
    return column


def _unpack_column(stored: StoredColumn, dtype: Any, row_count: int) -> Array:
    row_shape = () if stored.width is None else (stored.width,)
    column = np.empty((row_count, *row_shape), dtype)
    if column.size:
        column[...] = np.frombuffer(stored.content, stored.dtype).reshape(-1, *row_shape)
    return column
