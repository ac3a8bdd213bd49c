"""The store and the directories that a value of --data selects."""

from pathlib import Path

import platformdirs

from rhostream.storage.sqlite import SqliteStore
from rhostream.storage.store import Store, StoreError
lazy from rhostream.storage.postgres import PostgresStore


def get_data_directory(location: str | None) -> Path:
    """Return the directory that `location` names, or the user's default for None or a URL."""
    if location and "://" not in location:
        return Path(location).expanduser()
    return platformdirs.user_data_path("rhostream", appauthor=False)


def get_backup_directory(location: str | None) -> Path:
    return get_data_directory(location) / "snapshots"


def open_store(location: str | None, create: bool = True) -> Store:
    """Open SQLite for a directory, and PostgreSQL for a URL. `create` allows a new store."""
    if not location or "://" not in location:
        return SqliteStore(get_data_directory(location), create)
    if not location.startswith(("postgresql://", "postgres://")):
        raise StoreError("--data: specify a directory, or postgresql://USER@HOST:PORT/DATABASE")
    try:
        store_class = PostgresStore  # resolves the lazy import
    except ImportError:
        raise StoreError('PostgreSQL needs an extra: pip install ".[postgres]"') from None
    return store_class(location, create)
