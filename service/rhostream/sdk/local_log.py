"""The log of an in-process agent: it gathers transitions into entries, and has them learned."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable

from rhostream import limits
from rhostream.core.commits import Commit
from rhostream.core.state import AgentState
from rhostream.protocol.transitions import SequencePosition
from rhostream.storage.encoding import pack_entry
from rhostream_agents.learner import DIVERGENCE_MESSAGE
from rhostream_agents.read_ahead import ReadAhead
from rhostream_agents.transitions import Transition, Transitions

# An entry gathers single transitions up to this many, or for this long.
MAX_ENTRY_ROWS = 1000
MAX_ENTRY_SECONDS = 1.0


class LocalLog:
    def __init__(self, state: AgentState, entries: Iterable[bytes]) -> None:
        self._state = state
        self.before_learning: Callable[[], None] = lambda: None
        self.entries = deque(entries)  # the history
        self._commit = Commit(state, 0.0)
        self.pending: list[Transition] = []  # rows of `_commit` that the stages have not seen
        self._admitted_count = 0  # of `pending`; the others are all of `_source`
        self._source = ""
        self._stream: int | None = None  # of `_source`, once it is known
        self._read_ahead: ReadAhead | None = None

    def add_row(self, row: Transition, source: str, position: SequencePosition | None) -> bool:
        """Add `row` without learning it yet. Return False if its `position` was seen before."""
        commit = self._commit
        row_count = commit.row_count + len(self.pending) - self._admitted_count
        if row_count >= MAX_ENTRY_ROWS or time.time() > commit.time + MAX_ENTRY_SECONDS:
            self.close_entry()
            commit = self._commit
        if position or source != self._source:
            self._admit_rows()
            self._source = source
            self._stream = None if position else self._state.streams.indices.get(source)
        if self._stream is not None:
            row.stream = self._stream
            self.pending.append(row)
            return True
        if not commit.add_rows(source, [row], position):
            return False
        self.pending.append(row)
        self._admitted_count += 1
        self._stream = None if position else row.stream
        if commit.notices:  # before the number of a stream that has ended is used again
            self.close_entry()
        return True

    def add_batch(self, batch: Transitions, source: str) -> None:
        self.close_entry()
        for start in range(0, len(batch), limits.MAX_BATCH_ROWS):
            self._commit.add_batch(source, batch[start : start + limits.MAX_BATCH_ROWS], None)
            self._learn_batch(self._commit.take_new_rows())
            self.close_entry()

    def update_learner(self) -> bool:
        """Give the learner alone the pending rows. Return False if they need `learn_pending`."""
        if self._read_ahead is None:
            streams = self._state.streams
            stream_count = len(streams.indices) + len(streams.free_indices)
            self._read_ahead = ReadAhead(self._state.agent, stream_count)
        return self._read_ahead.learn_rows(self.pending)

    def learn_pending(self) -> None:
        if self.pending:
            self.before_learning()
            self._admit_rows()
            self.pending = []
            self._admitted_count = 0
            self._learn_batch(self._commit.take_new_rows())
        self._read_ahead = None

    def close_entry(self) -> None:
        self.learn_pending()
        state = self._state
        commit, self._commit = self._commit, Commit(state, time.time())
        if not commit.events:
            return
        for notice in commit.notices:
            state.agent.apply_notice(notice)
        entry = commit.build_entry()
        state.history.add_entry(entry, state.settings.common.history)
        self.entries.append(pack_entry(entry))
        while len(self.entries) > state.history.position - state.history.start.position:
            self.entries.popleft()

    def _admit_rows(self) -> None:
        if self._admitted_count < len(self.pending):
            self._commit.add_rows(self._source, self.pending[self._admitted_count :], None)
            self._admitted_count = len(self.pending)

    def _learn_batch(self, batch: Transitions) -> None:
        agent = self._state.agent
        read_ahead, self._read_ahead = self._read_ahead, None
        was_diverged = read_ahead.was_diverged if read_ahead else agent.has_diverged
        if read_ahead and read_ahead.row_count:
            agent.apply_transitions(batch[: read_ahead.row_count], is_frozen=False, is_learned=True)
            batch = batch[read_ahead.row_count :]
        agent.apply_transitions(batch, agent.is_frozen)
        if agent.has_diverged and not was_diverged:
            warnings.warn(DIVERGENCE_MESSAGE, RuntimeWarning, stacklevel=4)
