"""A source's unconfirmed transitions, with go-back-N retransmission. No I/O, and no clock."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from rhostream.protocol.batches import pack_batch, split_into_packets, to_wire_columns
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import BY_LEARNER, Array, Transition, Transitions

WINDOW_BATCH_COUNT = 8  # 100 sources stay within Mosquitto's queue of 1,000 messages
MIN_REWIND_INTERVAL_SECONDS = 0.1


@dataclass(slots=True)
class PendingBatch:
    seq: int
    row_count: int
    columns: dict[str, Array]  # in the wire format
    spaces: Spaces
    learner_count: int
    forfeited_count: int
    message_number: int = 0  # of the latest transmission

    @property
    def end_seq(self) -> int:
        return self.seq + self.row_count


class Outbox:
    def __init__(self, run: str) -> None:
        self.run = run
        self.open_rows: list[Transition] = []  # not yet in a batch
        self.forfeited_count = 0  # dropped BY_LEARNER steps, to report with the next batch
        self.in_flight_count = 0  # the number of leading batches that have been sent
        self._batches: deque[PendingBatch] = deque()
        self._batched_row_count = 0
        self._next_seq = 0
        self._message_count = 0
        self._rewind_time = 0.0

    def __len__(self) -> int:
        return self._batched_row_count + len(self.open_rows)

    @property
    def learner_count(self) -> int:
        """The number of BY_LEARNER steps that the guard has not accounted for."""
        batched_count = sum(batch.forfeited_count + batch.learner_count for batch in self._batches)
        open_count = sum(bool(row.flags & BY_LEARNER) for row in self.open_rows)
        return self.forfeited_count + batched_count + open_count

    @property
    def is_window_full(self) -> bool:
        return len(self._batches) >= WINDOW_BATCH_COUNT

    def close_batch(self, spaces: Spaces) -> None:
        if self.open_rows:
            self._append_batches(Transitions.from_rows(self.open_rows, spaces.actions.size), spaces)
            self.open_rows = []

    def add_batch(self, transitions: Transitions, spaces: Spaces) -> None:
        self.close_batch(spaces)
        self._append_batches(transitions, spaces)

    def add_gap(self, row_count: int, spaces: Spaces) -> None:
        """Skip the sequence numbers of dropped rows, so that the service counts them as missing."""
        self.close_batch(spaces)
        self._next_seq += row_count

    def _append_batches(self, transitions: Transitions, spaces: Spaces) -> None:
        for columns in split_into_packets(to_wire_columns(spaces, transitions)):
            batch = PendingBatch(
                seq=self._next_seq,
                row_count=len(columns["reward"]),
                columns=columns,
                spaces=spaces,
                learner_count=int(np.count_nonzero(columns.get("flags", 0) & BY_LEARNER)),
                forfeited_count=self.forfeited_count,
            )
            self._batches.append(batch)
            self._next_seq = batch.end_seq
            self._batched_row_count += batch.row_count
            self.forfeited_count = 0

    def allocate_message_number(self) -> int:
        self._message_count += 1
        return self._message_count

    def encode_unsent_batches(self, policy_version: int | None) -> Iterator[bytes]:
        """Yield a payload for each unsent batch in the window, and mark the batch as in flight."""
        after_seq = self._batches[self.in_flight_count - 1].end_seq if self.in_flight_count else 0
        for batch in list(islice(self._batches, self.in_flight_count, WINDOW_BATCH_COUNT)):
            echo = batch.message_number = self.allocate_message_number()
            header = {"run": self.run, "seq": batch.seq, "after": after_seq, "echo": echo}
            header |= {"policy": policy_version, "forfeited": batch.forfeited_count}
            self.in_flight_count += 1
            after_seq = batch.end_seq
            yield pack_batch(batch.spaces, batch.columns, **header)

    def confirm_batches(self, next_seq: int, echo: int) -> bool:
        """Remove the batches before `next_seq`, and return whether there were any.

        Batches sent after message `echo` stay, since the service must verify a reused run's data.
        """
        previous_count = self._batched_row_count
        while self._batches and self._batches[0].end_seq <= next_seq:
            if not 0 < self._batches[0].message_number <= echo:
                break
            self._batched_row_count -= self._batches.popleft().row_count
            self.in_flight_count = max(0, self.in_flight_count - 1)
        return self._batched_row_count < previous_count

    def rewind_if_lost(self, echo: int, now: float) -> None:
        """Mark the window as unsent if its first batch was sent no later than message `echo`."""
        is_lost = self.in_flight_count > 0 and self._batches[0].message_number <= echo
        if is_lost and now > self._rewind_time + MIN_REWIND_INTERVAL_SECONDS:
            self._rewind_time = now
            self.in_flight_count = 0

    def discard_batch(self, seq: int) -> int:
        """Remove the batch that starts at `seq`, and return its row count."""
        for index, batch in enumerate(islice(self._batches, WINDOW_BATCH_COUNT)):
            if batch.seq == seq:
                del self._batches[index]
                self._batched_row_count -= batch.row_count
                self.in_flight_count = 0
                return batch.row_count
        return 0
