"""Adding transitions to the outbox, or counting them as dropped."""

import logging
from collections import deque
from collections.abc import Callable

from rhostream.errors import Refusal
from rhostream.sdk.options import ConnectionOptions
from rhostream.sdk.sender import Sender
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import BY_LEARNER, Transition, Transitions

log = logging.getLogger("rhostream")

type TransitionFactory = Callable[[], Transition]  # validates and encodes, so it needs the spaces

MAX_OPEN_ROWS = 250


class OutboxWriter:
    """The writer of the outbox. It defers each factory until the first policy gives the spaces."""

    def __init__(self, sender: Sender, options: ConnectionOptions) -> None:
        self._sender = sender
        self._policy = sender.policy
        self._options = options
        self._deferred: deque[TransitionFactory | int] = deque()  # an int is the length of a gap
        self._deferred_count = 0
        self.dropped_count = 0

    def __len__(self) -> int:
        with self._sender.lock:  # the sender's thread moves rows between the counts
            return len(self._sender.outbox) + self._deferred_count

    def add_transition(self, factory: TransitionFactory, can_drop: bool = False) -> None:
        """Add a transition. With `can_drop`, a full buffer drops it regardless of `when_full`."""
        options = self._options
        with self._sender.lock:
            self.add_deferred()
            replica = self._policy.replica
            if (can_drop or options.drops_when_full) and len(self) >= options.buffer_size:
                # `factory` still runs, so that invalid input raises.
                self._record_drops(1, bool(replica and factory().flags & BY_LEARNER))
            elif replica is None:
                self._deferred.append(factory)
                self._deferred_count += 1
            else:
                self._append_row(factory, replica.spaces)

    def add_or_drop(self, factory: TransitionFactory) -> None:
        """Add a transition without raising, because the call that reported it has returned."""
        try:
            self.add_transition(factory, can_drop=True)
        except Refusal as refusal:
            if not self.dropped_count:
                log.warning("dropped a transition, and will count any further ones: %s", refusal)
            self._record_drops(1)

    def add_batch(self, batch: Transitions, spaces: Spaces) -> None:
        with self._sender.lock:
            self.add_deferred()
            free_count = len(batch)
            if self._options.drops_when_full:
                free_count = max(0, self._options.buffer_size - len(self))
            if free_count:
                self._sender.outbox.add_batch(batch[:free_count], spaces)
            overflow = batch[free_count:]
            self._record_drops(len(overflow), len(overflow.find_flagged_rows(BY_LEARNER)))
        self._sender.schedule_send()

    def add_deferred(self) -> None:
        if not self._deferred or self._policy.replica is None:
            return
        entries, self._deferred = self._deferred, deque()
        self._deferred_count = 0
        for entry in entries:
            if isinstance(entry, int):
                self._sender.outbox.add_gap(entry, self._policy.replica.spaces)
            else:
                self.add_or_drop(entry)

    def send_all(self) -> None:
        with self._sender.lock:
            self.add_deferred()
            if self._policy.replica:
                self._sender.outbox.close_batch(self._policy.replica.spaces)
        self._sender.schedule_send()

    def _record_drops(self, row_count: int, learner_count: int = 0) -> None:
        self.dropped_count += row_count
        self._sender.outbox.forfeited_count += learner_count
        if self._policy.replica is None:
            if self._deferred and isinstance(gap_length := self._deferred[-1], int):
                self._deferred[-1] = gap_length + row_count
            else:
                self._deferred.append(row_count)
        elif row_count:
            self.add_deferred()
            self._sender.outbox.add_gap(row_count, self._policy.replica.spaces)

    def _append_row(self, factory: TransitionFactory, spaces: Spaces) -> None:
        outbox = self._sender.outbox
        outbox.open_rows.append(factory())
        if len(outbox.open_rows) >= MAX_OPEN_ROWS:
            outbox.close_batch(spaces)
            self._sender.schedule_send()
        elif len(outbox.open_rows) == 1:
            self._sender.schedule_linger()
