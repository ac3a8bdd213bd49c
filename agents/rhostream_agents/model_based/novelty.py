"""Selecting the transitions to pin in the replay buffer: the first few of each stratum.

A policy that has learned to avoid something no longer shows why. A stratum is a range of one
field's raw values, together with an action. It ignores outcomes, so pinning biases no estimate.
"""

from typing import Annotated

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.features.fields import FieldKind
from rhostream_agents.jit import jit
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, Transitions

MAX_RANGES, MAX_ACTION_GROUPS = 32, 16


class NoveltyFilter(Schema):
    quotas: Annotated[Array, ArraySpec(np.int32, "fields", MAX_RANGES, None)] = msgspec.field(
        name="wanted"
    )  # by stratum
    # Each field's lowest value, ranges per unit, last range and period. Format 2 used the bins.
    axes: Annotated[Array | None, ArraySpec(np.float64, "fields", 4)] = None

    @classmethod
    def from_states(cls, problem: Problem, states: Array, max_rows: int) -> NoveltyFilter:
        """Divide the range of each field in `states` evenly, with `max_rows` among all strata."""
        axes = []
        for field, values in zip(problem.fields, states.T, strict=True):
            values = (
                np.array([field.low, field.high]) if field.is_bounded else field.wrap_values(values)
            )
            width = np.ptp(values) + field.is_integer or 1.0
            count = min(width, MAX_RANGES) if field.is_integer else MAX_RANGES
            period = field.high if field.kind == FieldKind.PERIODIC else 0.0
            axes.append((values.min(), count / width, count - 1, period))
        group_count = min(problem.actions, MAX_ACTION_GROUPS)
        quota = max(max_rows // (sum(last + 1 for _, _, last, _ in axes) * group_count), 1)
        return cls(np.full((len(axes), MAX_RANGES, group_count), quota, np.int32), np.array(axes))

    def select_rows(self, batch: Transitions, action_count: int) -> Array:
        assert self.axes is not None
        is_novel = np.zeros(len(batch), bool)
        states = np.ascontiguousarray(batch.state)
        _consume_quotas(states, batch.action, action_count, self.axes, self.quotas, is_novel)
        return np.flatnonzero(is_novel)


@jit
def _consume_quotas(
    states: Array, actions: Array, action_count: int, axes: Array, quotas: Array, is_novel: Array
) -> None:
    for t, action in enumerate(actions):
        group = action * quotas.shape[2] // action_count
        for n in range(len(axes)):
            low, scale, last, period = axes[n]
            x = states[t, n] % period if period else states[t, n]
            index = int(min(max((x - low) * scale, 0), last, MAX_RANGES - 1))
            if quotas[n, index, group]:
                quotas[n, index, group] -= 1
                is_novel[t] = True
