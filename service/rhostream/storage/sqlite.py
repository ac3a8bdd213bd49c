"""The default store: one SQLite file in the data directory."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import filelock

from rhostream.storage.atomic_files import create_directory, sync_directory
from rhostream.storage.checksums import CorruptDataError
from rhostream.storage.store import Row, Store, StoreError, build_corrupt_store_error

FILE_NAME = "rhostream.db"
# With this page size, large entries are written in two thirds of the time of SQLite's default.
# Larger pages would slow down a device's small commits.
_PAGE_BYTES = 16 * 2**10
_CHECKPOINT_BYTES = 8 * 2**20
_WRITE_PRAGMAS = (
    "synchronous=FULL",
    "fullfsync=ON",  # on macOS, a plain fsync stops at the drive's cache
    "secure_delete=OFF",
    "journal_size_limit=16777216",
    # The maintenance task checkpoints sooner, when no commit is waiting.
    f"wal_autocheckpoint={2 * _CHECKPOINT_BYTES // _PAGE_BYTES}",
)


class SqliteStore(Store):
    """The file stays read-only until the first write, so a rejected file is left unchanged."""

    driver_errors = (sqlite3.Error, OSError)
    begin_read_sql = "BEGIN"
    stall_hint = "its disk may be overloaded or failing"

    def __init__(self, directory: Path, create: bool) -> None:
        super().__init__()
        self._path = directory.absolute() / FILE_NAME
        self._file_lock = filelock.FileLock(directory / "rhostream.lock", thread_local=False)
        self._is_writable = False
        self._wal_bytes = 0  # an estimate of the bytes written since the last WAL checkpoint
        if not self._path.exists():
            if not create:
                raise StoreError(
                    f"there is no store in {directory}; specify its directory with --data"
                )
            self._create_database()
        try:
            self._connection = self._open_connection(self._path, "ro")
            (check_result,) = self.execute_sql("PRAGMA quick_check(1)").fetchone()
            if check_result != "ok":
                raise CorruptDataError(check_result.splitlines()[-1])
            self._check_format_version()
        except (sqlite3.DatabaseError, CorruptDataError) as error:
            error_name = getattr(error, "sqlite_errorname", "")
            if error_name.startswith(
                ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_FULL")
            ):
                raise StoreError(f"cannot open {self}: {error}") from None
            raise build_corrupt_store_error(self, error) from None

    def __str__(self) -> str:
        return str(self._path)

    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        return self._connection.execute(sql, parameters)

    def claim_agents(self, agents: Sequence[str]) -> None:
        try:
            self._file_lock.acquire(timeout=1)
        except filelock.Timeout:
            raise StoreError(
                f"a running rhostream uses {self._path.parent}; stop it, or choose another --data"
            ) from None
        except OSError as error:
            raise StoreError(f"cannot write to {self._path.parent}: {error.strerror}") from None

    def ensure_writable(self, agents: Sequence[str]) -> None:
        if self._is_writable:
            return
        try:
            self._connection.close()
            self._connection = self._open_connection(self._path, "rw")
            for pragma in _WRITE_PRAGMAS:
                self.execute_sql(f"PRAGMA {pragma}")
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to {self}: {error}") from None
        self._is_writable = True

    def take_maintenance_task(self) -> Callable[[], object] | None:
        if self._wal_bytes < _CHECKPOINT_BYTES:
            return None
        self._wal_bytes = 0
        return lambda: self.execute_sql("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _insert_row(self, table: str, agent: str, row: Row) -> None:
        super()._insert_row(table, agent, row)
        self._wal_bytes += len(row.data) + 2 * _PAGE_BYTES  # a table page and an index page

    def get_size_bytes(self) -> int:
        total_bytes = 0
        for suffix in ("", "-wal"):
            with suppress(OSError):
                total_bytes += self._path.with_name(FILE_NAME + suffix).stat().st_size
        return total_bytes

    def close(self) -> None:
        self._connection.close()
        self._file_lock.release()

    def _create_database(self) -> None:
        """Create the file atomically, so that an empty file always means corruption."""
        temporary_path = self._path.with_suffix(".new")
        try:
            create_directory(self._path.parent)
            self.claim_agents([])
            if self._path.exists():
                return
            # Delete the journal of a moved database, or SQLite would apply it to the new file.
            for stale_path in (temporary_path, *self._path.parent.glob(f"{FILE_NAME}-*")):
                stale_path.unlink(missing_ok=True)
            temporary_path.touch(mode=0o600)
            with closing(self._open_connection(temporary_path, "rw")) as self._connection:
                self.execute_sql(f"PRAGMA page_size={_PAGE_BYTES}")
                self._create_tables("BLOB")
                self.execute_sql("PRAGMA journal_mode=WAL")
            temporary_path.replace(self._path)
            sync_directory(self._path.parent)
        except self.driver_errors as error:
            cause = getattr(error, "strerror", None) or error
            raise StoreError(f"cannot create a store in {self._path.parent}: {cause}") from None

    @staticmethod
    def _open_connection(path: Path, mode: str) -> sqlite3.Connection:
        uri = f"{path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
