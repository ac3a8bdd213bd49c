"""An index of the recorded steps that an agent has stored, so that none is imported twice."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from rhostream.core.events import TickEvent
from rhostream.protocol.imports import BOUND_SYSTEM_LOG, FLOAT_DTYPE, KEY_DTYPE, StepIds
from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

MAX_INTERVALS_PER_LOG = 10_000  # on overflow, the two oldest intervals are merged
MERGE_TOLERANCE_STEPS = 1e-3  # lets consecutive steps merge despite rounding


class Segment(Schema):
    """Steps of a tabular log, sorted by key."""

    keys: Annotated[Array, ArraySpec(np.uint64, "steps")]
    checksums: Annotated[dict[str, Array], ArraySpec(np.uint8, "steps")]  # by column

    @classmethod
    def from_columns(cls, keys: Array, checksums: dict[str, Array]) -> Segment:
        order = keys.argsort(kind="stable")
        return cls(keys[order], {name: column[order] for name, column in checksums.items()})

    def find_rows(self, keys: Array) -> tuple[Array, Array]:
        """Return a mask of the `keys` that are in this segment, and their row indices."""
        rows = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        is_present = self.keys[rows] == keys
        return is_present, rows[is_present]


class Overlap(NamedTuple):
    """Counts of the steps that have the same key in two logs."""

    step_count: int
    mismatch_count: int
    shifted_mismatch_count: int  # if each step is compared with its neighbour instead


class StepIndex(Schema):
    """Steps by log name. Each list in `intervals` holds sorted times: start, end, start, ..."""

    intervals: dict[str, list[float]]
    segments: dict[str, list[Segment]]

    @classmethod
    def create_empty(cls) -> StepIndex:
        return cls({}, {})

    def add_tick(self, event: TickEvent, step_seconds: float) -> None:
        if event.row_count:
            end_time = event.tick.time
            self._add_interval(BOUND_SYSTEM_LOG, end_time - step_seconds, end_time, step_seconds)

    def add_steps(self, log: str, steps: StepIds) -> None:
        if steps.keys:
            self._add_segment(self.segments.setdefault(log, []), steps)
        elif step_seconds := steps.step_seconds:
            for time in np.frombuffer(steps.times, FLOAT_DTYPE).tolist():
                self._add_interval(
                    log, time - step_seconds / 2, time + step_seconds / 2, step_seconds
                )

    def _add_interval(self, log: str, start: float, end: float, step_seconds: float) -> None:
        bounds = self.intervals.setdefault(log, [])
        first = bisect_left(bounds, start - MERGE_TOLERANCE_STEPS * step_seconds)
        last = bisect_right(bounds, end + MERGE_TOLERANCE_STEPS * step_seconds)
        # An odd index lies within an interval, which then absorbs that end.
        bounds[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)
        if len(bounds) > 2 * MAX_INTERVALS_PER_LOG:
            del bounds[1:3]

    @staticmethod
    def _add_segment(segments: list[Segment], steps: StepIds) -> None:
        """Append `steps`, merging segments of similar size so that n steps cost O(n log n)."""
        keys = np.frombuffer(steps.keys, KEY_DTYPE)
        checksums = _decode_checksums(steps)
        while (
            segments
            and len(segments[-1].keys) <= 2 * len(keys)
            and segments[-1].checksums.keys() == checksums.keys()
        ):
            older = segments.pop()
            keys = np.concatenate([older.keys, keys])
            checksums = {
                name: np.concatenate([older.checksums[name], column])
                for name, column in checksums.items()
            }
        segments.append(Segment.from_columns(keys, checksums))

    def find_stored(self, logs: Sequence[str], steps: StepIds) -> Array:
        """Return a mask of the `steps` that any of `logs` has."""
        is_stored = np.zeros(len(steps), bool)
        keys = np.frombuffer(steps.keys, KEY_DTYPE)
        times = np.frombuffer(steps.times, FLOAT_DTYPE)
        for log in logs:
            if steps.times:
                is_stored |= np.searchsorted(self.intervals.get(log, []), times, "right") % 2 == 1
            for segment in self.segments.get(log, []) if steps.keys else ():
                is_stored |= segment.find_rows(keys)[0]
        return is_stored

    def compare_logs(self, steps: StepIds) -> dict[str, Overlap]:
        """Return the overlap of `steps` with each log that has any of their keys."""
        keys = np.frombuffer(steps.keys, KEY_DTYPE)
        checksums = _decode_checksums(steps)
        overlaps = {}
        for log, segments in self.segments.items():
            counts = np.zeros(len(Overlap._fields), int)
            for segment in segments:
                is_present, rows = segment.find_rows(keys)
                differs = np.zeros((2, len(rows)), bool)
                for name in checksums.keys() & segment.checksums.keys():
                    stored = segment.checksums[name][rows]
                    differs |= checksums[name][is_present] != [stored, np.roll(stored, 1)]
                counts += [len(rows), *differs.sum(axis=1)]
            if counts.any():
                overlaps[log] = Overlap(*counts.tolist())
        return overlaps


def _decode_checksums(steps: StepIds) -> dict[str, Array]:
    return {name: np.frombuffer(data, np.uint8) for name, data in steps.checksums.items()}
