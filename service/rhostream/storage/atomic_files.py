"""Atomic and durable creation of files and directories, also across a power failure."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

TEMPORARY_SUFFIX = ".partial"


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` if the context exits without an error."""
    temporary_path = path.with_name(path.name + TEMPORARY_SUFFIX)
    temporary_path.touch(mode=0o600)
    try:
        with temporary_path.open("wb") as file:
            _lock_file(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_directory(directory: Path) -> None:
    """Create `directory` and any missing parents, durably."""
    missing_paths = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in missing_paths:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush `directory` to disk, which makes its new and renamed files durable."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_abandoned_temporary_files(directory: Path) -> None:
    """Delete the backups in `directory` that a killed process left unfinished."""
    for temporary_path in directory.glob(f"*Z.*{TEMPORARY_SUFFIX}"):
        with suppress(OSError):  # the lock fails while its writer is running
            with temporary_path.open("rb") as file:
                _lock_file(file)
            temporary_path.unlink()


def _lock_file(file: IO[bytes]) -> None:
    """Lock `file` until it is closed. Windows needs no lock: it cannot delete an open file."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
