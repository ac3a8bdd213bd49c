"""The base class of SARSA and TD, with an eligibility trace per stream."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit_inline
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.streams import ensure_row_capacity, split_stream_runs
from rhostream_agents.td.learner import TdState, TemporalDifference, get_or_default
from rhostream_agents.td.progress import Rates
from rhostream_agents.td.steps import Steps, allocate_steps, copy_state, is_allowed, is_same_state
from rhostream_agents.td.traces import (
    StoredTrace,
    Trace,
    Traces,
    add_to_trace,
    apply_trace,
    clear_trace,
)
from rhostream_agents.td.weights import Weights, update_value
from rhostream_agents.transitions import EPISODE_END, FIRST, Array

TILES_TRACE_DECAY = 0.8


class PreviousSteps(Schema):
    """The next state and the next action mask of each stream's previous step."""

    is_valid: Annotated[Array, ArraySpec(np.bool_, "streams")] = msgspec.field(name="known")
    next_state: Annotated[Array, ArraySpec(np.int64, "streams", "tilings")] = msgspec.field(
        name="state"
    )
    next_allowed: Annotated[Array, ArraySpec(np.bool_, "streams", "actions")] = msgspec.field(
        name="allowed"
    )

    @classmethod
    def create_empty(cls, problem: Problem) -> PreviousSteps:
        steps = allocate_steps(0, problem)
        return cls(np.zeros(0, bool), steps.next_state, steps.next_allowed)

    def ensure_capacity(self, stream_count: int) -> None:
        if stream_count > len(self.is_valid):
            self.is_valid = ensure_row_capacity(self.is_valid, stream_count)
            self.next_state = ensure_row_capacity(self.next_state, stream_count)
            self.next_allowed = ensure_row_capacity(self.next_allowed, stream_count)


class TraceContext(NamedTuple):
    """The arrays of `PreviousSteps`, and the active trace."""

    is_valid: Array
    next_state: Array
    next_allowed: Array
    trace: Trace
    decay: float


class OnPolicyState(TdState):
    previous_steps: PreviousSteps = msgspec.field(name="arrivals")
    traces: dict[int, StoredTrace]


class OnPolicy(TemporalDifference):
    State: ClassVar[type[Schema]] = OnPolicyState

    def __init__(self, problem: Problem, settings: Any) -> None:
        super().__init__(problem, settings)
        is_textbook = settings.is_textbook
        default_decay = TILES_TRACE_DECAY if problem.is_tiled and not is_textbook else 0.0
        self._decay = float(get_or_default(settings.trace_decay, default_decay))
        self._previous_steps = PreviousSteps.create_empty(problem)
        cell_count = self.weights.cells.size
        self._traces = Traces(cell_count, is_accumulating=is_textbook, is_textbook=is_textbook)

    def _prepare_context(self, stream_count: int, step_count: int) -> Any:
        steps = self._previous_steps
        steps.ensure_capacity(stream_count)
        return TraceContext(
            steps.is_valid, steps.next_state, steps.next_allowed, self._traces.active, self._decay
        )

    def _iter_segments(self, streams: Array) -> Iterator[slice]:
        if not self._decay:  # no trace outlasts its step, so streams need no separate segments
            yield from super()._iter_segments(streams)
            return
        for rows in split_stream_runs(streams):
            self._select_stream(streams.item(rows.start))
            yield rows

    def _select_stream(self, stream: int) -> None:
        self._traces.select_stream(stream)

    def state(self) -> Any:
        base = asdict(super().state())
        return OnPolicyState(
            **base, previous_steps=self._previous_steps, traces=self._traces.get_state()
        )

    def load(self, state: Any) -> None:
        super().load(state)
        self._previous_steps = state.previous_steps
        self._traces.load_state(state.traces if self._decay else {})

    def _clear_streams(self, state: Any) -> None:
        super()._clear_streams(state)
        state.previous_steps = PreviousSteps.create_empty(self.problem)
        state.traces = {}


@jit_inline
def is_continuation(context: TraceContext, steps: Steps, t: int) -> bool:
    """Return whether step `t` starts in its predecessor's next state, in the same episode."""
    stream = steps.stream[t]
    has_predecessor = context.is_valid[stream] and not steps.flags[t] & FIRST
    return bool(has_predecessor and is_same_state(context.next_state, stream, steps.state, t))


@jit_inline
def update_with_trace(
    context: TraceContext, q: Weights, steps: Steps, t: int, column: int, rates: Rates, error: float
) -> None:
    """z += step_size for this step's cells;  weights += error * z;  z *= discount * decay."""
    if context.decay:
        if not is_continuation(context, steps, t):
            clear_trace(context.trace)
        max_increment = 0.0
        for k in range(steps.state.shape[1]):
            cell = steps.state[t, k] * q.cells.shape[1] + column
            add_to_trace(context.trace, cell, rates.step_size[k])
            max_increment = max(max_increment, rates.step_size[k])
        apply_trace(context.trace, q, error, rates.discount * context.decay, max_increment)
    else:
        update_value(q, steps.state, t, column, rates.step_size, error)
    stream = steps.stream[t]
    for action in range(context.next_allowed.shape[1]):
        context.next_allowed[stream, action] = is_allowed(steps.next_allowed, t, action)
    copy_state(steps.next_state, t, context.next_state, stream)
    context.is_valid[stream] = not steps.flags[t] & EPISODE_END
