"""One agent's write-ahead log, which is also its history, and the snapshots that shorten replay."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rhostream.core.events import LogEntry
from rhostream.core.state import AgentState
from rhostream.storage.committer import Committer
from rhostream.storage.encoding import SnapshotParts, pack_entry
from rhostream.storage.recovery import LogTail
from rhostream.storage.store import Append, Checkpoint, Row, StoreError, Write

logger = logging.getLogger(__name__)

# A snapshot is due when the log tail exceeds `MAX_TAIL_BYTES` or `TARGET_REPLAY_SECONDS`.
MAX_TAIL_BYTES = 8 * 2**20
TARGET_REPLAY_SECONDS = 0.5
# Both limits scale up until snapshots take only `SNAPSHOT_TIME_FRACTION` of the learning time.
SNAPSHOT_TIME_FRACTION = 0.1
MAX_REPLAY_SECONDS = 2.0
CONCURRENT_SNAPSHOT_FACTOR = 2
MAX_CONSECUTIVE_EMPTY_ENTRIES = 1000  # a snapshot removes these entries
RETRY_SECONDS = 0.5


class WriteAheadLog:
    """Retries a failed write until it succeeds. Meanwhile `error_message` holds the cause."""

    def __init__(
        self,
        agent_name: str,
        committer: Committer,
        record_commit_seconds: Callable[[float], None],
        tail: LogTail,
    ) -> None:
        self._agent_name = agent_name
        self._committer = committer
        self._record_commit_seconds = record_commit_seconds
        self._tail_bytes = tail.byte_count
        self._replay_seconds = tail.replay_seconds
        self._replay_limit_seconds = TARGET_REPLAY_SECONDS
        self._reader_count = 0
        self.error_message: str | None = None

    async def append_entry(self, entry: LogEntry, position: int, is_urgent: bool = False) -> None:
        """Commit `entry`. For `is_urgent`, see `Committer.submit_write`."""
        packed_entry = pack_entry(entry)
        self._tail_bytes += len(packed_entry)
        start_time = time.perf_counter()
        await self._write_with_retries(
            Append(self._agent_name, Row(position, packed_entry)), is_urgent
        )
        self._record_commit_seconds(time.perf_counter() - start_time)

    def add_learning_time(self, seconds: float) -> None:
        """Add time spent learning, which a replay would have to spend again."""
        self._replay_seconds += seconds

    @contextmanager
    def suspend_trimming(self) -> Iterator[None]:
        """Within this context, no snapshot becomes due and none trims the log."""
        self._reader_count += 1
        try:
            yield
        finally:
            self._reader_count -= 1

    @property
    def has_readers(self) -> bool:
        return self._reader_count > 0

    def is_snapshot_due(self, state: AgentState) -> bool:
        # Raise the limits during another agent's snapshot, as concurrent snapshots delay commits.
        limit_factor = CONCURRENT_SNAPSHOT_FACTOR if self._committer.active_snapshot_count else 1
        limit_seconds = self._replay_limit_seconds * limit_factor
        # The byte limit scales too, or a large agent's slow snapshots would be too frequent.
        return not self._reader_count and (
            self._replay_seconds > limit_seconds
            or self._tail_bytes > MAX_TAIL_BYTES * limit_seconds / TARGET_REPLAY_SECONDS
            or state.history.empty_entry_count >= MAX_CONSECUTIVE_EMPTY_ENTRIES
        )

    async def write_snapshot(self, state: AgentState) -> None:
        """Write a snapshot and trim the log. `state` must not change until this returns."""
        start_time = time.perf_counter()
        history = state.history
        trim_position = -1
        if not self._reader_count:
            history.drop_empty_entries()
            trim_position = history.start.position
        parts = SnapshotParts(state.create_snapshot())
        checkpoint = Checkpoint(
            self._agent_name, parts, trim_position, last_position=history.position
        )
        self._committer.active_snapshot_count += 1
        try:
            await self._write_with_retries(checkpoint)
        finally:
            self._committer.active_snapshot_count -= 1
        self._tail_bytes = 0
        self._replay_seconds = 0.0
        limit_seconds = (time.perf_counter() - start_time) / SNAPSHOT_TIME_FRACTION
        self._replay_limit_seconds = min(
            max(limit_seconds, TARGET_REPLAY_SECONDS), MAX_REPLAY_SECONDS
        )

    async def _write_with_retries(self, write: Write, is_urgent: bool = False) -> None:
        while True:
            try:
                await self._committer.submit_write(write, is_urgent)
            except StoreError as error:
                if self.error_message is None:
                    logger.error(
                        "%s: %s; nothing is acknowledged until the store recovers",
                        self._agent_name,
                        error,
                    )
                self.error_message = str(error)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                if self.error_message is not None:
                    logger.info("%s: the store has recovered", self._agent_name)
                self.error_message = None
                return
