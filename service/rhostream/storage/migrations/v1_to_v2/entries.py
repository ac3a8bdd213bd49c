"""The conversion of logged transitions to log entries of format 2."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rhostream.storage.migrations.v1_to_v2.decoding import ACTOR_FLAGS, Array, Step
from rhostream.storage.migrations.v1_to_v2.ledger import StreamUpdate
from rhostream.storage.migrations.v1_to_v2.spaces import Spaces

# Flags of format 2.
UNREWARDED = 16
LATE = 32
FIRST = 128


class EntryConverter:
    """Builds entries that only train the learner.

    They have no events and no actor flags, because the `Ledger` has already applied those.
    """

    def __init__(self, spaces: Spaces, is_frozen: bool) -> None:
        self._spaces = spaces
        self._is_frozen = is_frozen
        origin = [0.0] * len(spaces.fields) if "tiles" in spaces.kinds else 0
        # With both flags a row is neither learned nor counted, so it only breaks its stream.
        self._placeholder = Step(origin, 0, 0.0, origin, flags=UNREWARDED | LATE)

    def convert_updates(self, time: float, updates: Iterable[StreamUpdate]) -> list[Any] | None:
        """Return the entry for `updates`, or None if they have no steps and break no stream."""
        steps: list[Step] = []
        streams: list[int] = []
        first_rows = []
        for update in updates:
            if update.breaks_stream:
                first_rows.append(len(steps))
            steps += update.steps or [self._placeholder] * update.breaks_stream
            streams += [update.stream] * (len(steps) - len(streams))
        if not steps:
            return None

        columns = self._spaces.build_columns(steps, streams)
        columns["state"] = self._spaces.get_raw_states([step.state for step in steps])
        columns["next_state"] = self._spaces.get_raw_states([step.next_state for step in steps])
        if columns["next_allowed"].all():
            columns["next_allowed"] = columns["next_allowed"][:, :0]
        columns["flags"] &= ~np.uint16(ACTOR_FLAGS)
        columns["flags"][first_rows] |= FIRST
        columns["probability"] = np.full(len(steps), np.nan)
        column_order = (*Step._fields, "probability", "stream")
        fields = {
            "time": float(time),
            "first_row": 0,  # this and `spaces` matter only in the history
            "spaces": 0,
            "frozen": self._is_frozen,
            "events": [],
            "notices": [],
            "rows": len(steps),
            "columns": [_encode_column(columns[name]) for name in column_order],
            "rho": None,
        }
        return list(fields.values())


def _encode_column(column: Array) -> list[Any]:
    width = column.shape[1] if column.ndim > 1 else None
    return [column.dtype.str, width, column.tobytes()]
