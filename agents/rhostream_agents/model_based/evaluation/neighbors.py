"""How often each action was tried in similar states, for explanations."""

import numpy as np

from rhostream_agents.features.fields import FieldKind
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array, Transitions

CELL_COUNT = 256  # about, over the observed range
MIN_DIVISIONS, MAX_DIVISIONS = 2, 10  # of one field
HASH_MULTIPLIER = 1_000_003  # with many fields a key overflows, and is then a hash


class NeighborCounts:
    def __init__(self, problem: Problem, columns: list[int], rows: Transitions) -> None:
        self._fields = {n: problem.fields[n] for n in columns}
        self._divisions = min(
            max(round(CELL_COUNT ** (1 / len(columns))), MIN_DIVISIONS), MAX_DIVISIONS
        )
        self._low, self._high = rows.state.min(axis=0), rows.state.max(axis=0)
        self._keys, cell = np.unique(self._compute_keys(rows.state), return_inverse=True)
        self._visits = np.zeros((len(self._keys) + 1, problem.actions))  # the last is for no cell
        np.add.at(self._visits, (cell, rows.action), 1)

    def get_visits(self, states: Array) -> Array:
        keys = self._compute_keys(states)
        cell = np.searchsorted(self._keys, keys)
        return np.asarray(
            self._visits[np.where(self._keys.take(cell, mode="clip") == keys, cell, -1)]
        )

    def _compute_keys(self, states: Array) -> Array:
        keys = np.zeros(len(states), np.int64)
        for n, field in self._fields.items():
            x = states[:, n]
            if field.kind == FieldKind.PERIODIC:
                x = field.wrap_values(x) / field.high * self._divisions
            elif field.kind != FieldKind.LABELS:
                # The extremes lie in the middle of their cells, so a state just beyond is near.
                x = (x - self._low[n]) / (self._high[n] - self._low[n] or 1.0)
                x = np.round(x * (self._divisions - 1)).clip(-1, self._divisions)
            keys = keys * HASH_MULTIPLIER + x.astype(np.int64)
        return keys
