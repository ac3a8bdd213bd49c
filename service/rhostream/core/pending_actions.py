"""The actions that `act` selected, until `observe` reports their outcomes."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from rhostream.core.nearest_states import NearestStateIndex, get_rounding_step
from rhostream_agents.features.fields import Field
from rhostream_agents.safety.action_selection import ActionRecord
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import BY_LEARNER, State

# Expiry runs every EXPIRY_RECORD_COUNT records, plus the number pending at the previous run.
EXPIRY_RECORD_COUNT = 1000
MAX_PENDING_RECORDS = 100_000
MAX_UNGUARDED_RECORDS = 10_000  # only the history needs unguarded records
COPY_PREFIX = "copy-"  # starts the source names that the vector methods generate


class Pool(Enum):
    """The records of several sources, for an `observe` whose source has no match."""

    NAMED = auto()
    COPIES = auto()


type Group = str | Pool  # a source, where "" is the unnamed one, or a pool


class PendingEntry(NamedTuple):
    number: int  # the 1-based sequence number of the selection
    source: str
    record: ActionRecord


class StoredPendingActions(Schema):
    indexed: list[PendingEntry]
    latest: PendingEntry | None
    unindexed: list[ActionRecord]
    record_count: int
    last_review: int
    next_review: int
    has_observed: bool
    rounding_steps: list[float]


class ActionIndex:
    """Records by source, state and action, for outcomes that are reported in any order."""

    def __init__(self, get_fields: Callable[[], Sequence[Field]]) -> None:
        self._get_fields = get_fields
        self.entries: OrderedDict[int, PendingEntry] = OrderedDict()
        self.unguarded_count = 0
        # Both hold entry numbers, oldest first. `_by_state` is further keyed by action.
        self._by_group: dict[Group, OrderedDict[int, None]] = {}
        self._by_state: dict[tuple[Group, State], dict[int, OrderedDict[int, None]]] = {}
        self._nearest: NearestStateIndex | None = None  # built on the first inexact lookup
        self.rounding_steps: list[float] = []  # by field: the finest in any rounded match

    def add_entry(self, entry: PendingEntry) -> None:
        number, source, record = entry
        self.entries[number] = entry
        for group in _get_groups(source):
            self._by_group.setdefault(group, OrderedDict())[number] = None
            by_action = self._by_state.setdefault((group, record.state), {})
            by_action.setdefault(record.action, OrderedDict())[number] = None
        if self._nearest:
            self._nearest.add_state(number, record.state, record.action)
        self.unguarded_count += not record.flags

    def pop_record(self, number: int) -> ActionRecord:
        _, source, record = self.entries.pop(number)
        for group in _get_groups(source):
            _discard_number(self._by_group, group, number)
            by_action = self._by_state[key := (group, record.state)]
            _discard_number(by_action, record.action, number)
            if not by_action:
                del self._by_state[key]
        if self._nearest:
            self._nearest.remove_state(number)
        self.unguarded_count -= not record.flags
        return record

    def find_number(self, state: State, action: int, source: str) -> int | None:
        """Return the best matching entry's number, excluding entries of other named sources."""
        tiers: list[list[Group]] = [[source], ["", Pool.COPIES]] if source else [["", Pool.NAMED]]
        for tier in tiers:
            groups = [group for group in tier if group in self._by_group]
            for find in (self._find_exact, self._find_rounded):
                for group in groups:
                    if number := find(group, state, action):
                        return number
        return self._find_reread(source, state) if source in self._by_group and source else None

    def _find_exact(self, group: Group, state: State, action: int) -> int | None:
        """Return the oldest entry with `state` and `action`, or else the latest with `state`."""
        if not (by_action := self._by_state.get((group, state))):
            return None
        if action in by_action:
            return next(iter(by_action[action]))
        return max(next(reversed(numbers)) for numbers in by_action.values())

    def _find_rounded(self, group: Group, state: State, action: int) -> int | None:
        fields = self._get_fields()
        if all(field.is_integer for field in fields):
            return None
        members = self._by_group[group]
        if len(members) == 1 and isinstance(group, str) and group and "" not in self._by_group:
            return self._find_reread(group, state)  # no search is needed
        if self._nearest is None:
            self._nearest = NearestStateIndex(fields)
            for number, _, record in self.entries.values():
                self._nearest.add_state(number, record.state, record.action)
        steps = list(map(get_rounding_step, state))
        steps = list(map(min, steps, self.rounding_steps or steps, strict=True))
        for number in self._nearest.find_ids(state, action, steps):
            if number in members:
                self.rounding_steps = steps
                return number
        return None

    def _find_reread(self, source: str, state: State) -> int | None:
        """Return the latest entry of `source`, if its integer fields equal those of `state`."""
        number = next(reversed(self._by_group[source]))
        pairs = zip(self._get_fields(), self.entries[number].record.state, state, strict=True)
        return number if all(a == b for field, a, b in pairs if field.is_integer) else None


class PendingActions:
    """Action records that await an outcome. Indexing is slow, so it is done on demand.

    `on_expiry` receives each guarded record that expires without an outcome.
    """

    def __init__(
        self, get_fields: Callable[[], Sequence[Field]], on_expiry: Callable[[ActionRecord], None]
    ) -> None:
        self._get_fields = get_fields
        self._on_expiry = on_expiry
        # Unguarded records without a source. Any thread may append to it without a lock.
        self.unindexed: deque[ActionRecord] = deque(maxlen=MAX_UNGUARDED_RECORDS)
        self._latest: ActionRecord | None = None  # not indexed, since it is usually taken next
        self._latest_source = ""
        self._index = ActionIndex(get_fields)
        self.learner_count = 0  # the pending records that are flagged BY_LEARNER
        self._record_count = 0
        self._last_review = 0  # `_record_count` at the last `_expire_records`
        self._next_review = EXPIRY_RECORD_COUNT
        self._has_observed = False  # reset by `_expire_records`

    def __len__(self) -> int:
        return len(self._index.entries) + (self._latest is not None) + len(self.unindexed)

    def add_record(self, record: ActionRecord, source: str = "") -> None:
        if record.flags or source:
            self._drain_unindexed()
            self._set_latest(record, source)
        else:
            self.unindexed.append(record)

    def take_record(self, state: State, action: int, source: str = "") -> ActionRecord | None:
        """Remove and return the record that led to this transition, if there is one."""
        entries = self._index.entries
        if len(self.unindexed) == 1 and not (self._latest or entries):
            record = self.unindexed[0]
            if record.action == action and record.state == state:
                return self.unindexed.popleft()
        self._drain_unindexed()
        latest = self._latest
        # Prefer the latest record, unless it is guarded: the guard needs the oldest match.
        if (
            latest is not None
            and latest.action == action
            and latest.state == state
            and (self._latest_source == source or not (self._latest_source or entries))
            and not (latest.flags and entries)
        ):
            self._latest = None
            record = latest
        else:
            self._index_latest()
            if not entries or (number := self._index.find_number(state, action, source)) is None:
                return None
            record = self._index.pop_record(number)
        self._has_observed = True
        self.learner_count -= record.flags == BY_LEARNER
        return record

    def take_all(self) -> list[tuple[ActionRecord, str]]:
        """Remove and return all records with their sources, even if the fields have changed."""
        self._index, index = ActionIndex(self._get_fields), self._index
        records = [(entry.record, entry.source) for entry in index.entries.values()]
        records += [(self._latest, self._latest_source)] if self._latest else []
        self.unindexed, unindexed = deque(maxlen=MAX_UNGUARDED_RECORDS), self.unindexed
        self._latest = None
        self.learner_count = 0
        return records + [(record, "") for record in list(unindexed)]

    def discard_unguarded(self) -> None:
        self._index_latest()
        entries = self._index.entries.values()
        for number in [entry.number for entry in entries if not entry.record.flags]:
            self._index.pop_record(number)

    def get_state(self) -> StoredPendingActions:
        latest = self._latest
        return StoredPendingActions(
            indexed=list(self._index.entries.values()),
            latest=PendingEntry(self._record_count, self._latest_source, latest)
            if latest
            else None,
            unindexed=list(self.unindexed),
            record_count=self._record_count,
            last_review=self._last_review,
            next_review=self._next_review,
            has_observed=self._has_observed,
            rounding_steps=self._index.rounding_steps,
        )

    def load_state(self, stored: StoredPendingActions) -> None:
        for entry in stored.indexed:
            self._index.add_entry(entry)
        if stored.latest:
            _, self._latest_source, self._latest = stored.latest
        entries = [*stored.indexed, *filter(None, [stored.latest])]
        self.learner_count = sum(entry.record.flags == BY_LEARNER for entry in entries)
        self.unindexed.extend(stored.unindexed)
        self._record_count = stored.record_count
        self._last_review = stored.last_review
        self._next_review = stored.next_review
        self._has_observed = stored.has_observed
        self._index.rounding_steps = stored.rounding_steps

    def _drain_unindexed(self) -> None:
        while self.unindexed:
            self._set_latest(self.unindexed.popleft(), "")

    def _set_latest(self, record: ActionRecord, source: str) -> None:
        if self._latest is not None:
            self._index_latest()
        index = self._index
        # Discard unguarded records before adding a guarded one, whose outcome they could match.
        if index.unguarded_count > (0 if record.flags else MAX_UNGUARDED_RECORDS):
            self.discard_unguarded()
        self._latest = record
        self._latest_source = source
        self._record_count += 1
        self.learner_count += record.flags == BY_LEARNER
        # Expire only after an `observe` or on overflow: a caller may act many times first.
        if self._record_count >= self._next_review and (
            self._has_observed or len(index.entries) > MAX_PENDING_RECORDS
        ):
            self._expire_records()

    def _expire_records(self) -> None:
        """Remove the records that were already pending at the previous call."""
        numbers = list(takewhile(self._last_review.__ge__, self._index.entries))
        expired = list(map(self._index.pop_record, numbers))
        has_observed, self._has_observed = self._has_observed, False
        self.learner_count -= sum(record.flags == BY_LEARNER for record in expired)
        self._last_review = self._record_count
        self._next_review = self._record_count + len(self._index.entries) + 1 + EXPIRY_RECORD_COUNT
        for record in expired:
            if record.flags == BY_LEARNER or (record.flags and has_observed):
                self._on_expiry(record)

    def _index_latest(self) -> None:
        if self._latest is not None:
            entry = PendingEntry(self._record_count, self._latest_source, self._latest)
            self._index.add_entry(entry)
            self._latest = None


def _get_groups(source: str) -> tuple[Group, ...]:
    if source.startswith(COPY_PREFIX):
        return source, Pool.NAMED, Pool.COPIES
    return (source, Pool.NAMED) if source else (source,)


def _discard_number[K](index: dict[K, OrderedDict[int, None]], key: K, number: int) -> None:
    del index[key][number]
    if not index[key]:
        del index[key]
