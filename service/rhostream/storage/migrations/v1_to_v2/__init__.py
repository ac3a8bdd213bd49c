"""The migration from format 1, which release 0.1.0 wrote, to format 2.

A snapshot of format 1 holds the attributes of that release's classes, and its states are already
encoded. Its log holds no raw readings, so it is replayed once and does not become history:

- Components that changed since 0.1.0 are replayed here, by the rules of 0.1.0: the bookkeeping of
  sources, the guard's account and R-learning.
- For any other learner, the transitions become entries of format 2, which recovery replays.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from rhostream.storage.migrations.v1_to_v2.decoding import PlainMap, decode_msgpack, is_snapshot
from rhostream.storage.migrations.v1_to_v2.entries import EntryConverter
from rhostream.storage.migrations.v1_to_v2.ledger import Ledger
from rhostream.storage.migrations.v1_to_v2.r_learning import RLearningReplay
from rhostream.storage.migrations.v1_to_v2.snapshot import convert_snapshot
from rhostream.storage.migrations.v1_to_v2.spaces import Spaces

__all__ = ["MigratedAgent", "decode_msgpack", "is_snapshot", "migrate_agent"]


class MigratedAgent(NamedTuple):
    """An agent in format 2."""

    snapshot: PlainMap  # its history is empty, and starts at the end of the old log
    entries: list[list[Any]]  # to be replayed on the snapshot, but not added to its history


def migrate_agent(snapshot: PlainMap, position: int, entries: Iterable[Any]) -> MigratedAgent:
    """Convert the decoded `snapshot`, taken at log `position`, and the `entries` after it."""
    settings = snapshot["settings"]
    spaces = Spaces(settings)
    ledger = Ledger(snapshot, position)
    converter = EntryConverter(spaces, is_frozen=settings.get("mode") == "frozen")
    r_learning = RLearningReplay(snapshot) if settings["algorithm"] == "r-learning" else None
    converted_entries = []
    for time, records in entries:
        updates = ledger.apply_entry(time, records)
        if r_learning:
            r_learning.apply_updates(updates)
        elif entry := converter.convert_updates(time, updates):
            converted_entries.append(entry)
    return MigratedAgent(convert_snapshot(snapshot, ledger, spaces), converted_entries)
