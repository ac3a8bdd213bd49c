"""Export of the history as one record per transition, with labels instead of raw values."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from rhostream.core.events import LogEntry
from rhostream.core.history import History
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import (
    BINNED,
    BY_BASELINE,
    BY_LEARNER,
    LATE,
    OVERRIDDEN,
    TERMINATED,
    TRUNCATED,
    UNREWARDED,
    Array,
)

type Record = dict[str, Any]

CHUNK_ROWS = 500  # a stalled reader holds one chunk in memory


def get_field_names(history: History) -> list[str]:
    """Return the current field names, followed by those that only older records have."""
    epochs = [history.epochs[-1], *(epoch for epoch, _ in reversed(history.get_retained_epochs()))]
    return list(dict.fromkeys(name for epoch in epochs for name in epoch.spaces["state"]))


def iter_record_chunks(entries: Iterable[LogEntry], history: History) -> Iterator[list[Record]]:
    """Yield the retained rows of `entries` as records, at most CHUNK_ROWS at a time."""
    spaces_by_fingerprint = {
        epoch.fingerprint: Spaces(epoch.spaces) for epoch, _ in history.get_retained_epochs()
    }
    for entry in entries:
        trimmed_row_count = max(0, history.first_row - entry.first_row)
        sources = entry.get_row_sources()
        for start in range(trimmed_row_count, len(entry.transitions), CHUNK_ROWS):
            spaces = spaces_by_fingerprint[entry.spaces_fingerprint]
            yield list(_build_records(entry, slice(start, start + CHUNK_ROWS), sources, spaces))


def _build_records(
    entry: LogEntry, chunk: slice, sources: list[str], spaces: Spaces
) -> Iterator[Record]:
    rows = entry.transitions[chunk]
    for source, state, action, reward, next_state, flags, duration, probability in zip(
        sources[chunk],
        decode_states(spaces, rows.state),
        rows.action.tolist(),
        rows.reward.tolist(),
        decode_states(spaces, rows.next_state),
        rows.flags.tolist(),
        rows.duration.tolist(),
        rows.probability.tolist(),
        strict=True,
    ):
        has_reward = not flags & UNREWARDED
        # A row that is both UNREWARDED and LATE only retracts an earlier row's penalty.
        if has_reward or not flags & LATE:
            yield {
                "time": round(entry.time, 6),
                "source": source,
                "state": state,
                "action": spaces.actions.get_label(action),
                "reward": reward if has_reward else None,
                "next_state": next_state if has_reward else None,
                "duration": duration if has_reward else None,
                "terminated": bool(flags & TERMINATED),
                "truncated": bool(flags & TRUNCATED),
                "chosen_by": _get_actor_name(flags, probability),
                "probability": None if math.isnan(probability) else probability,
                "binned": bool(flags & BINNED),
            }


def decode_states(spaces: Spaces, states: Array) -> list[Record]:
    """Decode raw `states` into one map from field name to value per row."""
    columns = [
        field.decode_values(raw)
        for field, raw in zip(spaces.fields.values(), states.T, strict=True)
    ]
    return [dict(zip(spaces.fields, values, strict=True)) for values in zip(*columns, strict=True)]


def _get_actor_name(flags: int, probability: float) -> str:
    if flags & OVERRIDDEN:
        return "source"
    if flags & BY_BASELINE:
        return "baseline"
    return "learner" if flags & BY_LEARNER or not math.isnan(probability) else "source"
