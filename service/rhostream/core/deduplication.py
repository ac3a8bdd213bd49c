"""Deduplication of numbered transitions by source, run and seq, so that resending is safe."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from rhostream import limits
from rhostream.core.run_checksums import merge_checksums, unpack_checksums
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream_agents.schemas import Schema

GUARANTEED_RUNS_PER_SOURCE = 8  # retained regardless of other sources
SPARE_RUNS = 100_000  # retained in addition, shared by all sources
MAX_MISSING_RANGES_PER_RUN = 32

type SeqRange = tuple[int, int]  # half-open


class SequenceWindow(NamedTuple):
    """The seqs received in one run: all below `next_seq`, except those in `missing_ranges`."""

    next_seq: int = 0
    missing_ranges: tuple[SeqRange, ...] = ()
    checksums: bytes = b""

    def find_new_ranges(self, start: int, end: int) -> list[SeqRange]:
        """Return the parts of [`start`, `end`) not yet received. Refuse an implausible jump."""
        if start == self.next_seq:
            return [(start, end)] if start < end else []
        if start - self.next_seq > limits.MAX_SEQ_GAP:
            problem = f"{start} is more than {limits.MAX_SEQ_GAP:,} past {self.next_seq}"
            hint = "count 0, 1, 2 ..., not by a clock"
            raise Refusal(RefusalReason.BAD_VALUE, f"seq: {problem}, which comes next; {hint}")
        parts = [
            (max(low, start), min(high, end))
            for low, high in (*self.missing_ranges, (self.next_seq, end))
        ]
        return [(low, high) for low, high in parts if low < high]

    def add_range(self, seq: int, row_count: int, checksums: bytes) -> SequenceWindow:
        """Return the window after receiving `row_count` transitions that start at `seq`."""
        missing_ranges = self.missing_ranges
        if seq > self.next_seq:
            missing_ranges = (*missing_ranges, (self.next_seq, seq))
        elif seq < self.next_seq:  # a late transition fills part of a missing range
            parts = [
                part
                for low, high in missing_ranges
                for part in ((low, min(high, seq)), (max(low, seq + row_count), high))
            ]
            missing_ranges = tuple((low, high) for low, high in parts if low < high)
        checksums = merge_checksums(self.checksums, checksums) if checksums else self.checksums
        next_seq = max(self.next_seq, seq + row_count)
        return SequenceWindow(next_seq, missing_ranges[-MAX_MISSING_RANGES_PER_RUN:], checksums)


EMPTY_WINDOW = SequenceWindow()


class StreamUpdate(NamedTuple):
    """The effect of new transitions on the streams of their source."""

    stream: str  # the name of the stream that the transitions belong to
    is_discontinuous: bool  # whether they do not continue that stream's last transition
    skipped_count: int  # the number of seqs missing before them
    ended_streams: list[str]  # the streams of evicted runs


class DeduplicatorState(Schema):
    # Keyed by source and run. A source's latest run is last.
    windows: dict[str, dict[str, SequenceWindow]] = msgspec.field(name="runs")
    # The (source, run) pairs of all but the latest runs, in eviction order.
    eviction_queue: list[tuple[str, str]] = msgspec.field(name="earlier")
    shared_sources: list[str] = msgspec.field(name="shared")  # sources whose runs have interleaved


def get_run_stream_name(source: str, run: str) -> str:
    """Return the stream name of `run`. No source name equals it, since none has a slash."""
    return f"{source}/{run}"


class Deduplicator:
    """The sequence window of each run.

    A source is one stream until its runs interleave. That shows that several workers share its
    name, so from then on each run is a separate stream.
    """

    def __init__(self, stored: DeduplicatorState) -> None:
        self._windows = stored.windows
        self._eviction_queue = OrderedDict.fromkeys(stored.eviction_queue)
        self._shared_sources = set(stored.shared_sources)
        self._conflicts: dict[str, int] = {}  # by stream name, the first seq whose data differed

    def get_state(self) -> DeduplicatorState:
        return DeduplicatorState(
            self._windows, list(self._eviction_queue), sorted(self._shared_sources)
        )

    def get_window(self, source: str, run: str) -> SequenceWindow:
        runs = self._windows.get(source)
        return runs.get(run, EMPTY_WINDOW) if runs else EMPTY_WINDOW

    def verify_content(self, source: str, run: str, checksums: dict[int, int]) -> None:
        """Raise Refusal if any of `checksums` since the last seq 0 differs from the stored one."""
        stream = get_run_stream_name(source, run)
        stored_checksums = unpack_checksums(self.get_window(source, run).checksums)
        if 0 in checksums:
            self._conflicts.pop(stream, None)
        for seq, checksum in checksums.items():
            if stored_checksums.get(seq, checksum) != checksum:
                self._conflicts.setdefault(stream, seq)
        if stream in self._conflicts:
            problem = f"already has other data at seq {self._conflicts[stream]}"
            raise Refusal(
                RefusalReason.BAD_VALUE,
                f"run: {format_value(run)} {problem}; use a new run for new data",
            )

    def clear_checksums(self) -> None:
        """Discard the checksums, since the raw values that they cover depend on the spaces."""
        for runs in self._windows.values():
            runs |= {run: window._replace(checksums=b"") for run, window in runs.items()}

    def record_transitions(
        self, source: str, run: str, seq: int, row_count: int, checksums: bytes
    ) -> StreamUpdate:
        """Record `row_count` new transitions that start at `seq`."""
        runs = self._windows.setdefault(source, {})
        latest_run = next(reversed(runs), run)
        if latest_run != run:
            self._eviction_queue[source, latest_run] = None
            if run in runs:
                del self._eviction_queue[source, run]
                self._shared_sources.add(source)
        window = runs.pop(run, EMPTY_WINDOW)
        runs[run] = window.add_range(seq, row_count, checksums)
        is_shared = source in self._shared_sources
        return StreamUpdate(
            stream=get_run_stream_name(source, run) if is_shared else source,
            is_discontinuous=seq != window.next_seq or (latest_run != run and not is_shared),
            skipped_count=max(0, seq - window.next_seq),
            ended_streams=self._evict_runs() if latest_run != run else [],
        )

    def _evict_runs(self) -> list[str]:
        """Evict the oldest runs beyond the capacity, and return their stream names."""
        ended_streams = []
        capacity = SPARE_RUNS + (GUARANTEED_RUNS_PER_SOURCE - 1) * len(self._windows)
        while len(self._eviction_queue) > capacity:
            source, run = oldest = next(iter(self._eviction_queue))
            if len(self._windows[source]) > GUARANTEED_RUNS_PER_SOURCE:
                del self._eviction_queue[oldest], self._windows[source][run]
                ended_streams.append(get_run_stream_name(source, run))
                self._conflicts.pop(ended_streams[-1], None)
            else:
                self._eviction_queue.move_to_end(oldest)
        return ended_streams

    def remove_source(self, source: str) -> list[str]:
        """Remove `source`, and return every name that its streams may have had."""
        runs = self._windows.pop(source, {})
        for run in runs:
            self._eviction_queue.pop((source, run), None)
            self._conflicts.pop(get_run_stream_name(source, run), None)
        self._shared_sources.discard(source)
        return [source, *(get_run_stream_name(source, run) for run in runs)]
