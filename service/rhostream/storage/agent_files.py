"""An agent as one file: a header, the parts of a snapshot, and the entries of its history.

The file is a sequence of frames, each with its length in front. An empty frame ends a section.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from rhostream.core.state import AgentState
from rhostream.errors import RhostreamError
from rhostream.storage.atomic_files import open_atomic
from rhostream.storage.checksums import CorruptDataError, add_checksum, verify_checksum
from rhostream.storage.encoding import FORMAT_VERSION, SnapshotParts
from rhostream.storage.migrations import v1_to_v2
from rhostream.storage.recovery import recover_from_rows, take_log_range
from rhostream.storage.store import Row, check_format_version
from rhostream_agents.learner import PlanType
from rhostream_agents.schemas import Schema, validate_schema

MAGIC = b"rhostream\n"
LENGTH_BYTES = 4
END_OF_SECTION = b""


class FileHeader(Schema):
    format_version: int = msgspec.field(name="format")
    agent: str
    time: float
    transition_count: int = msgspec.field(name="transitions")
    rho: float | None


class AgentFile(NamedTuple):
    header: FileHeader
    state: AgentState
    entries: Iterator[Row]  # the history; readable only while the file is open


def write_agent(
    path: Path,
    agent_name: str,
    state: AgentState,
    entries: Iterable[bytes],
    local_state: Schema | None = None,
) -> None:
    """Write `state` and the `entries` after `state.history.start`, without changing its actions."""
    has_behavior_plan = PlanType.BEHAVIOR in state.agent.plans
    # Include a behavior plan, so that a service can select actions as soon as it starts.
    behavior_plan = (
        None if has_behavior_plan else state.agent.planning.make_detached_plan(PlanType.BEHAVIOR)
    )
    state.agent.planning.update_plan(PlanType.EVALUATION)
    snapshot = state.create_snapshot()
    snapshot.agent.local_state = local_state
    if behavior_plan is not None:
        snapshot.agent.plans[PlanType.BEHAVIOR] = behavior_plan
    header = FileHeader(
        format_version=FORMAT_VERSION,
        agent=agent_name,
        time=time.time(),
        transition_count=state.agent.statistics.transition_count,
        rho=state.policy_view.get_estimate().rho,
    )
    write_file(path, header, SnapshotParts(snapshot), entries)


def write_file(
    path: Path, header: object, snapshot_parts: Iterable[bytes], entries: Iterable[bytes]
) -> None:
    header_frame = add_checksum(msgspec.msgpack.encode(header))
    frames = chain([header_frame], snapshot_parts, [END_OF_SECTION], entries, [END_OF_SECTION])
    try:
        with open_atomic(path) as file:
            file.write(MAGIC)
            write_frames(file, frames)
    except OSError as error:
        raise RhostreamError(f"cannot write to {path.parent}: {error.strerror}") from None


def write_frames(file: IO[bytes], frames: Iterable[bytes]) -> None:
    for frame in frames:
        file.write(len(frame).to_bytes(LENGTH_BYTES) + frame)


def read_section(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the frames up to the end of the current section, with their checksums verified."""
    while len(prefix := file.read(LENGTH_BYTES)) == LENGTH_BYTES:
        if not (length := int.from_bytes(prefix)):
            return
        frame = file.read(length)
        verify_checksum(frame)
        yield frame
    raise CorruptDataError("the file is truncated")


def read_header(path: Path) -> FileHeader:
    with _open_for_reading(path) as file:
        header, _ = _read_header_and_snapshot(path, file)
        return header


@contextmanager
def open_agent_file(path: Path, agent_name: str | None = None) -> Iterator[AgentFile]:
    """Load the agent in `path`. `agent_name`, if set, replaces its stored name."""
    with _open_for_reading(path) as file:
        header, snapshot_parts = _read_header_and_snapshot(path, file)
        recovered = recover_from_rows(
            agent_name or header.agent,
            snapshot_rows=starmap(Row, enumerate(snapshot_parts)),
            read_log=lambda after: iter([]),  # a file has no entries after its snapshot
            read_history=partial(_read_history, path),
        )
        if recovered is None or next(snapshot_parts, None):
            raise CorruptDataError("its snapshot has too few or too many parts")
        history = recovered.state.history
        rows = starmap(Row, enumerate(read_section(file), history.start.position + 1))
        entries = take_log_range(rows, history.start.position, history.position)
        yield AgentFile(header, recovered.state, entries)


def _read_history(path: Path, start_position: int) -> Iterator[Row]:
    """Yield the history for a migration, from a second handle so that the first does not move."""
    with path.open("rb") as file:
        _, snapshot_parts = _read_header_and_snapshot(path, file)
        deque(snapshot_parts, maxlen=0)
        yield from starmap(Row, enumerate(read_section(file), start_position + 1))


def _read_header_and_snapshot(path: Path, file: IO[bytes]) -> tuple[FileHeader, Iterator[bytes]]:
    """Return the header, and an iterator that reads the parts of the snapshot."""
    if file.read(len(MAGIC)) == MAGIC:
        snapshot_parts = read_section(file)
        header = msgspec.msgpack.decode(verify_checksum(next(snapshot_parts, b"")))
    else:  # in format 1, the file is one map that also holds the snapshot
        file.seek(0)
        try:
            header = v1_to_v2.decode_msgpack(verify_checksum(file.read()))
        except ValueError as error:
            raise CorruptDataError(str(error)) from None
        snapshot_parts = iter([header.pop("snapshot", b"")])
    check_format_version(header.get("format"), str(path))
    if "transitions" not in header:
        raise RhostreamError(f"{path} holds the rows of a damaged agent, and cannot be restored")
    return validate_schema(header, FileHeader), snapshot_parts


@contextmanager
def _open_for_reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RhostreamError(f"cannot read {path}: {error.strerror}") from None
    except CorruptDataError as error:
        raise RhostreamError(f"{path} is damaged, or is not a snapshot: {error}") from None
