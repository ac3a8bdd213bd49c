"""Recovery of an agent from its snapshot and its log, in any format."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any, NamedTuple

import msgspec

from rhostream.core.events import LogEntry
from rhostream.core.history import History
from rhostream.core.state import AgentState, Snapshot
from rhostream.settings.agents import parse_agent_settings
from rhostream.storage.checksums import CorruptDataError, verify_checksum
from rhostream.storage.encoding import (
    FORMAT_VERSION,
    StoredEntry,
    build_entry,
    decode_snapshot,
    unpack_entry,
)
from rhostream.storage.migrations import v1_to_v2, v2_to_v3
from rhostream.storage.store import Row, Store, StoreError, check_format_version
from rhostream_agents.agent import StoredAgent
from rhostream_agents.array_specs import validate_arrays
from rhostream_agents.schemas import can_hold_arrays, validate_schema

type LogReader = Callable[[int], Iterator[Row]]  # yields the rows after a position


class UnusableAgentError(StoreError):
    """One agent's stored data cannot be used. The store itself works."""


class LogTail(NamedTuple):
    """The cost of the log since the last snapshot."""

    byte_count: int = 0
    replay_seconds: float = 0.0


class RecoveredAgent(NamedTuple):
    state: AgentState  # with the settings that it was stored with
    tail: LogTail
    is_migrated: bool  # the stored data is still in an earlier format


class _DecodedAgent(NamedTuple):
    """A decoded snapshot in the current format, before schema validation."""

    stored_version: int
    snapshot: Any
    converted_entries: list[Any]  # from a log in format 1; the store does not have them


def recover_agent(store: Store, agent_name: str) -> RecoveredAgent | None:
    """Return the agent as of its last commit, or None if `store` does not have it."""
    with report_corruption(store, agent_name):
        read_log = partial(store.read_log_rows, agent_name)
        return recover_from_rows(agent_name, store.read_snapshot_rows(agent_name), read_log)


def recover_from_rows(
    agent_name: str,
    snapshot_rows: Iterator[Row],
    read_log: LogReader,
    read_history: LogReader | None = None,
) -> RecoveredAgent | None:
    """Load a snapshot, migrating it if necessary, and replay the log after it.

    A migration may read the entries before the snapshot from `read_history`, which defaults to
    `read_log`.
    """
    if (first_row := next(snapshot_rows, None)) is None:
        if next(read_log(-1), None):
            raise CorruptDataError("its snapshot is missing")
        return None
    decoded = _decode_agent(
        agent_name, first_row, snapshot_rows, read_log, read_history or read_log
    )
    try:
        state = _load_snapshot(agent_name, validate_schema(decoded.snapshot, Snapshot))
    except msgspec.ValidationError as error:
        message = f"its snapshot does not fit format {decoded.stored_version}: {error}"
        raise CorruptDataError(message) from None
    if decoded.converted_entries:
        history = deepcopy(state.history)  # only entries in the store can be history
        for entry in decoded.converted_entries:
            state.replay_entry(build_entry(validate_schema(entry, StoredEntry)))
        state.history = history

    byte_count = 0
    start_time = time.perf_counter()
    position = state.history.position
    for row in _check_consecutive(read_log(position), position):
        state.replay_entry(unpack_entry(row.data))
        byte_count += len(row.data)
    tail = LogTail(byte_count, replay_seconds=time.perf_counter() - start_time)
    return RecoveredAgent(state, tail, is_migrated=decoded.stored_version < FORMAT_VERSION)


def _decode_agent(
    agent_name: str,
    first_row: Row,
    other_rows: Iterator[Row],
    read_log: LogReader,
    read_history: LogReader,
) -> _DecodedAgent:
    """Decode the rows of a snapshot, and apply each migration from their format on."""
    first_part = verify_checksum(first_row.data)
    if v1_to_v2.is_snapshot(first_part):
        version = 1
    else:
        version = msgspec.msgpack.decode(first_part).get("format")
        check_format_version(version, f"agent {agent_name!r}")
    try:
        if version == 1:
            position = first_row.position
            log_rows = _check_consecutive(read_log(position), position)
            snapshot, converted_entries = v1_to_v2.migrate_agent(
                v1_to_v2.decode_msgpack(first_part),
                position,
                (v1_to_v2.decode_msgpack(verify_checksum(row.data)) for row in log_rows),
            )
        else:
            snapshot = decode_snapshot(row.data for row in _check_consecutive(other_rows, 0))
            converted_entries = []
        if version <= 2:
            history_reader = partial(_decode_history, snapshot["history"], read_history)
            snapshot = v2_to_v3.migrate_snapshot(snapshot, history_reader)
    except (LookupError, TypeError, ValueError) as error:  # no schema has checked the data yet
        raise CorruptDataError(f"its data does not fit format {version}: {error!r}") from None
    return _DecodedAgent(version, snapshot, converted_entries)


def _decode_history(history: dict[str, Any], read_history: LogReader) -> Iterator[Any]:
    """Yield as plain data the entries of `history`, which is plain data in format 2."""
    rows = read_history(history["start"][0])
    for row in takewhile(lambda row: row.position <= history["position"], rows):
        yield msgspec.msgpack.decode(verify_checksum(row.data))


def _load_snapshot(agent_name: str, snapshot: Snapshot) -> AgentState:
    settings = parse_agent_settings(agent_name, snapshot.settings)
    for field in _get_array_holding_fields():
        value = getattr(snapshot, field.name)
        validate_arrays(value, settings.spaces.problem.dimensions, f"$.{field.encode_name}")
    return AgentState(settings, snapshot)


@cache
def _get_array_holding_fields() -> list[msgspec.structs.FieldInfo]:
    """Return the fields of a snapshot to validate. `Agent.load` validates the agent's arrays.

    Selecting them by type avoids a walk over the sources and runs, which may be very many.
    """
    fields = msgspec.structs.fields(Snapshot)
    return [f for f in fields if f.type is not StoredAgent and can_hold_arrays(f.type)]


class _SnapshotSettings(msgspec.Struct):
    settings: dict[str, Any]


def read_stored_settings(store: Store, agent_name: str) -> dict[str, Any]:
    """Return an agent's settings without loading it, or {} if it is corrupt or in format 1."""
    for row in islice(store.read_snapshot_rows(agent_name), 1, 2):
        with suppress(CorruptDataError, msgspec.DecodeError):
            data = verify_checksum(row.data)
            return msgspec.msgpack.decode(data, type=_SnapshotSettings).settings
    return {}


def read_entries(store: Store, agent_name: str, after: int, until: int) -> Iterator[LogEntry]:
    """Yield the entries with `after` < position <= `until`."""
    with report_corruption(store, agent_name):
        for row in take_log_range(store.read_log_rows(agent_name, after), after, until):
            yield unpack_entry(row.data)


def read_history_entries(store: Store, agent_name: str, history: History) -> Iterator[LogEntry]:
    return read_entries(store, agent_name, history.start.position, history.position)


def read_history_rows(store: Store, agent_name: str, history: History) -> Iterator[Row]:
    """Yield the log rows of `history`, with their checksums verified."""
    after = history.start.position
    for row in take_log_range(store.read_log_rows(agent_name, after), after, history.position):
        verify_checksum(row.data)
        yield row


def take_log_range(rows: Iterator[Row], after: int, until: int) -> Iterator[Row]:
    """Yield the rows with `after` < position <= `until`, or raise CorruptDataError."""
    consecutive_rows = _check_consecutive(rows, after)
    for position in range(after + 1, until + 1):
        if (row := next(consecutive_rows, None)) is None:
            raise CorruptDataError(
                f"a part of the log is missing: expected position {position}, found the end"
            )
        yield row


def _check_consecutive(rows: Iterator[Row], after: int) -> Iterator[Row]:
    for position, row in enumerate(rows, after + 1):
        if row.position != position:
            raise CorruptDataError(
                f"a part of the log is missing: expected position {position}, found {row.position}"
            )
        yield row


@contextmanager
def report_corruption(store: Store, agent_name: str) -> Iterator[None]:
    """Convert a CorruptDataError into an error that names the agent and the remedies."""
    try:
        yield
    except CorruptDataError as error:
        raise UnusableAgentError(
            f"agent {agent_name!r} in {store} is damaged: {error}. Nothing was changed. Restore a "
            "backup with `rhostream snapshot restore`, or reset the agent with "
            f"`rhostream snapshot reset {agent_name}`."
        ) from None
