"""The interface of a store, and the SQL that SQLite and PostgreSQL share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, ClassVar, NamedTuple

from rhostream import limits
from rhostream.errors import RhostreamError
from rhostream.storage.checksums import CorruptDataError
from rhostream.storage.encoding import FORMAT_VERSION

ROWS_PER_QUERY = {"snapshots": 4, "log": 64}


class StoreError(RhostreamError):
    """The store cannot be read or written."""


class Row(NamedTuple):
    position: int
    data: bytes


class Append(NamedTuple):
    agent: str
    entry: Row


class Checkpoint(NamedTuple):
    """A snapshot that replaces the previous snapshot, and trims the log at both ends."""

    agent: str
    parts: Iterable[bytes]
    trim_position: int  # entries up to and including this position are deleted
    last_position: int = limits.MAX_COUNT  # entries after this position are deleted


Write = Append | Checkpoint  # not a `type` alias, on which `isinstance` fails


class Store(ABC):
    """Any thread may read, write or delete. For any other call, hold `lock`."""

    driver_errors: ClassVar[tuple[type[Exception], ...]]
    begin_read_sql: ClassVar[str]
    stall_hint: ClassVar[str]  # the likely cause, if the store does not respond

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._is_in_transaction = False

    @abstractmethod
    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """Run one statement, with `?` for each parameter, and return the cursor."""

    @abstractmethod
    def claim_agents(self, agents: Sequence[str]) -> None:
        """Become the only writer of `agents`, or raise StoreError."""

    @abstractmethod
    def get_size_bytes(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def ensure_writable(self, agents: Sequence[str]) -> None:
        """Prepare to write, or raise StoreError if `agents` cannot be written."""

    def balance_agents(self, agents: Sequence[str]) -> set[str]:
        """Return this instance's share of `agents`. The caller must `release_agent` any others."""
        return set(agents)

    def leave_group(self) -> bool:
        """Take no further share of the agents. Return whether another instance remains."""
        return False

    def is_owner(self, agent: str) -> bool:
        """Return whether this instance owns `agent`, without a query. It is thread-safe."""
        return True

    def confirm_ownership(self, agent: str) -> None:  # noqa: B027
        """Query the store, and raise StoreError unless this instance still owns `agent`."""

    def release_agent(self, agent: str) -> None:  # noqa: B027
        """Let another instance own `agent`."""

    def take_maintenance_task(self) -> Callable[[], object] | None:
        """Return any maintenance that is due, to be run after a commit has been reported."""
        return None

    def list_agents(self) -> list[str]:
        with self._open_transaction(self.begin_read_sql):
            rows = self.execute_sql(
                "SELECT agent FROM rhostream_snapshots UNION SELECT agent FROM rhostream_log "
                "ORDER BY agent"
            ).fetchall()
        return [name for (name,) in rows]

    def open_read_transaction(self) -> AbstractContextManager[None]:
        """Return a context with a consistent view of the store, even while others write."""
        return self._open_transaction(self.begin_read_sql)

    def read_snapshot_rows(self, agent: str) -> Iterator[Row]:
        """Yield the parts of the snapshot of `agent`, without verifying them."""
        return self._read_rows("snapshots", agent, -1)

    def read_log_rows(self, agent: str, after: int) -> Iterator[Row]:
        """Yield the log rows of `agent` whose position is greater than `after`."""
        return self._read_rows("log", agent, after)

    def _read_rows(self, table: str, agent: str, after: int) -> Iterator[Row]:
        """Read a page at a time, which bounds memory and lets commits run between pages."""
        while True:
            with self._open_transaction(None):
                page = self.execute_sql(
                    f"SELECT position, data FROM rhostream_{table} WHERE agent = ? "
                    f"AND position > ? ORDER BY position LIMIT {ROWS_PER_QUERY[table]}",
                    [agent, after],
                ).fetchall()
            yield from map(Row._make, page)
            if len(page) < ROWS_PER_QUERY[table]:
                return
            after = page[-1][0]

    def commit_writes(self, writes: Sequence[Write]) -> None:
        """Commit `writes` atomically and durably. Repeating a write is harmless."""
        is_one_statement = len(writes) == 1 and isinstance(writes[0], Append)
        begin_sql = None if is_one_statement else "BEGIN"  # a single statement autocommits
        with self._open_write_transaction([write.agent for write in writes], begin_sql):
            for write in writes:
                if isinstance(write, Append):
                    self._insert_row("log", write.agent, write.entry)
                else:
                    self._write_checkpoint(write)

    def replace_agent(self, agent: str, parts: Iterable[bytes], entries: Iterable[Row]) -> None:
        """Replace the snapshot and the log of `agent` in one transaction."""
        with self._open_write_transaction([agent], "BEGIN"):
            self._delete_rows(agent)
            self._write_checkpoint(Checkpoint(agent, parts, trim_position=0))
            for entry in entries:
                self._insert_row("log", agent, entry)

    def delete_agent(self, agent: str) -> None:
        with self._open_write_transaction([agent], "BEGIN"):
            self._delete_rows(agent)

    @contextmanager
    def _open_write_transaction(
        self, agents: Sequence[str], begin_sql: str | None
    ) -> Iterator[None]:
        with self.lock:
            self.ensure_writable(agents)
            with self._open_transaction(begin_sql):
                yield

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        agent = checkpoint.agent
        self.execute_sql("DELETE FROM rhostream_snapshots WHERE agent = ?", [agent])
        delete_sql = "DELETE FROM rhostream_log WHERE agent = ? AND position"
        self.execute_sql(f"{delete_sql} <= ?", [agent, checkpoint.trim_position])
        self.execute_sql(f"{delete_sql} > ?", [agent, checkpoint.last_position])
        # A snapshot precedes any new entry, so an older release refuses the store from now on.
        self.execute_sql(
            "UPDATE rhostream_format SET version = ? WHERE version < ?", [FORMAT_VERSION] * 2
        )
        for position, part in enumerate(checkpoint.parts):
            self._insert_row("snapshots", agent, Row(position, part))

    def _insert_row(self, table: str, agent: str, row: Row) -> None:
        self.execute_sql(
            f"INSERT INTO rhostream_{table} (agent, position, data) VALUES (?, ?, ?) "
            "ON CONFLICT DO NOTHING",
            [agent, *row],
        )

    def _delete_rows(self, agent: str) -> None:
        for table in ("snapshots", "log"):
            self.execute_sql(f"DELETE FROM rhostream_{table} WHERE agent = ?", [agent])

    def _create_tables(self, blob_type: str) -> None:
        for table in ("snapshots", "log"):
            self.execute_sql(
                f"CREATE TABLE rhostream_{table} (agent TEXT NOT NULL, position BIGINT NOT NULL, "
                f"data {blob_type} NOT NULL, PRIMARY KEY (agent, position))"
            )
        self.execute_sql("CREATE TABLE rhostream_format (version INTEGER NOT NULL)")
        self.execute_sql("INSERT INTO rhostream_format VALUES (?)", [FORMAT_VERSION])

    def _check_format_version(self) -> None:
        (version,) = self.execute_sql("SELECT max(version) FROM rhostream_format").fetchone()
        check_format_version(version, str(self))

    @contextmanager
    def _open_transaction(self, begin_sql: str | None) -> Iterator[None]:
        """Begin with `begin_sql`, unless it is None or a transaction is already open.

        Errors of the driver are raised as StoreError.
        """
        with self.lock:
            is_nested = self._is_in_transaction
            begin_sql = None if is_nested else begin_sql
            self._is_in_transaction = is_nested or begin_sql is not None
            try:
                if begin_sql:
                    self.execute_sql(begin_sql)
                yield
                if begin_sql:
                    self.execute_sql("COMMIT")
            except Exception as error:
                if begin_sql:
                    with suppress(*self.driver_errors):
                        self.execute_sql("ROLLBACK")
                if not isinstance(error, self.driver_errors):
                    raise
                cause = str(error).splitlines()[0]
                raise StoreError(f"the store at {self} failed: {cause}") from None
            finally:
                self._is_in_transaction = is_nested


def check_format_version(version: Any, location: str) -> None:
    """Raise unless this release can read `version`. `location` names the data in the error."""
    if type(version) is not int or version < 1:
        raise CorruptDataError("its format version is missing")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{location} has format {version}, and this rhostream reads up to {FORMAT_VERSION}; "
            "upgrade rhostream. Nothing was changed."
        )


def build_corrupt_store_error(location: object, cause: object) -> StoreError:
    return StoreError(
        f"{location} is damaged: {cause}. Nothing was changed. Move it aside, then restore a "
        "backup with `rhostream snapshot restore`, or start with an empty store."
    )
