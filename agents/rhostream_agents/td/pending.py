"""Deferring a step until its stream's next step supplies the next state or the next action."""

from typing import NamedTuple

import msgspec
import numpy as np

from rhostream_agents.jit import jit_inline
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.streams import ensure_row_capacity
from rhostream_agents.td.steps import (
    Steps,
    allocate_steps,
    copy_state,
    copy_step,
    ensure_step_capacity,
    is_same_state,
    select_steps,
)
from rhostream_agents.transitions import EPISODE_END, FIRST, NO_ACTION, TERMINATED, Array


class PendingState(Schema):
    rows_by_stream: dict[int, int] = msgspec.field(name="waiting")  # each stream's row in `steps`
    steps: Steps


class PendingSteps(NamedTuple):
    """At most one deferred step per stream, indexed by stream."""

    needs_initial_state: bool  # a terminated step leads into the next episode's initial state
    needs_next_action: bool
    is_pending: Array
    steps: Steps

    @classmethod
    def from_state(
        cls,
        state: PendingState,
        problem: Problem,
        needs_initial_state: bool,
        needs_next_action: bool,
    ) -> PendingSteps:
        streams, rows = list(state.rows_by_stream), list(state.rows_by_stream.values())
        steps = allocate_steps(0, problem)
        pending = cls(needs_initial_state, needs_next_action, np.zeros(0, bool), steps)
        pending = pending.ensure_capacity(max(streams, default=-1) + 1)
        pending.is_pending[streams] = True
        for column, stored_column in zip(pending.steps, state.steps, strict=True):
            column[streams] = stored_column[rows]
        return pending

    def get_state(self) -> PendingState:
        streams = np.flatnonzero(self.is_pending)
        rows = {stream: row for row, stream in enumerate(streams.tolist())}
        return PendingState(rows, select_steps(self.steps, streams))

    def ensure_capacity(self, stream_count: int) -> PendingSteps:
        if stream_count <= len(self.is_pending):
            return self
        steps = ensure_step_capacity(self.steps, stream_count)
        return self._replace(
            is_pending=ensure_row_capacity(self.is_pending, stream_count), steps=steps
        )


@jit_inline
def complete_pending_step(pending: PendingSteps, steps: Steps, t: int) -> bool:
    """Fill in the deferred predecessor of step `t`, and return whether there is one."""
    stream = steps.stream[t]
    if not pending.is_pending[stream] or steps.flags[t] & FIRST:
        return False
    deferred = pending.steps
    if deferred.flags[stream] & TERMINATED:
        copy_state(steps.state, t, deferred.next_state, stream)
        for action in range(deferred.next_allowed.shape[1]):
            deferred.next_allowed[stream, action] = True
    # After a discontinuity, the next action stays unknown.
    if is_same_state(deferred.next_state, stream, steps.state, t):
        deferred.next_action[stream] = steps.action[t]
    return True


@jit_inline
def defer_incomplete_step(pending: PendingSteps, steps: Steps, t: int) -> bool:
    """Store step `t` if it needs its successor, and return whether it does."""
    stream, flags = steps.stream[t], steps.flags[t]
    lacks_state = pending.needs_initial_state and flags & TERMINATED != 0
    lacks_action = steps.next_action[t] == NO_ACTION and not flags & EPISODE_END
    is_deferred = lacks_state or (pending.needs_next_action and lacks_action)
    pending.is_pending[stream] = is_deferred
    if is_deferred:
        copy_step(steps, t, pending.steps, stream)
    return bool(is_deferred)
