"""Two corrections to an off-policy average-reward learner's values of rarely visited pairs.

Staleness: all values drift together, except those without updates, so a state that is visited only
at the start may prefer inaction forever. Each pair's first visits are therefore replayed.

Maximization bias: a rare action's noisy value is the maximum too often, and biases rho above the
optimum. It therefore has a penalty of two standard errors, which decays with its share of visits.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict

from rhostream_agents.jit import jit, jit_inline
from rhostream_agents.problem import Problem
from rhostream_agents.td.control import Control
from rhostream_agents.td.learner import TABLE_STEP_SIZE, TdState
from rhostream_agents.td.steps import (
    Steps,
    allocate_steps,
    copy_step,
    ensure_step_capacity,
    select_steps,
)
from rhostream_agents.td.weights import Weights, get_max_value
from rhostream_agents.transitions import Array

MAX_EARLY_VISITS = 64
BUFFER_CAPACITY = 8192
RARE_VISIT_RATIO = 0.05  # relative to the state's most visited action
PENALTY_STANDARD_ERRORS = 2


class CorrectedState(TdState):
    early_visits: Steps = msgspec.field(name="young")


class EarlyVisitBuffer(NamedTuple):
    """A ring buffer of the latest steps of pairs with at most MAX_EARLY_VISITS visits."""

    steps: Steps  # empty if the corrections are disabled
    write_count: Array  # one element

    @classmethod
    def from_steps(cls, steps: Steps) -> EarlyVisitBuffer:
        latest_steps = select_steps(steps, slice(-BUFFER_CAPACITY, None))
        return cls(latest_steps, np.array([len(latest_steps.reward)]))

    def reserve_rows(self, extra_count: int) -> EarlyVisitBuffer:
        row_count = min(self.write_count.item() + extra_count, BUFFER_CAPACITY)
        return EarlyVisitBuffer(ensure_step_capacity(self.steps, row_count), self.write_count)

    @property
    def chronological_rows(self) -> Array:
        write_count = self.write_count.item()
        return np.arange(max(0, write_count - BUFFER_CAPACITY), write_count) % BUFFER_CAPACITY


@jit_inline
def record_early_visit(buffer: EarlyVisitBuffer, q: Weights, steps: Steps, t: int) -> None:
    is_enabled = len(buffer.steps.reward) > 0
    if is_enabled and q.visits[steps.state[t, 0], steps.action[t]] <= MAX_EARLY_VISITS:
        copy_step(steps, t, buffer.steps, buffer.write_count[0] % BUFFER_CAPACITY)
        buffer.write_count[0] += 1


class CorrectedControl(Control):
    """The corrections apply to a table with the default `step_size` and no `initial_value`."""

    State = CorrectedState

    def __init__(self, problem: Problem, settings: Any) -> None:
        super().__init__(problem, settings)
        has_defaults = settings.initial_value is None and settings.step_size is None
        self._is_corrected = has_defaults and not problem.is_tiled
        self._buffer = EarlyVisitBuffer.from_steps(allocate_steps(0, problem))
        self._allocate_penalty()

    def _prepare_context(self, stream_count: int, step_count: int) -> Any:
        if self._is_corrected:  # each stream may also have a pending step
            self._buffer = self._buffer.reserve_rows(step_count + min(stream_count, step_count))
        return self._buffer

    def review_values(self, is_thorough: bool) -> None:
        if is_thorough and self._is_corrected:
            self._update_penalty()
            if self._buffer.write_count.item():
                self._replay_early_visits()

    def _update_penalty(self) -> None:
        visits = np.maximum(self.weights.visits, 1)
        # NumPy reduces short rows many times faster in column-major order.
        max_visits = np.asfortranarray(self.weights.visits).max(axis=1)
        threshold = np.maximum(RARE_VISIT_RATIO * max_visits[:, None], 1)
        rate = TABLE_STEP_SIZE
        step_size = np.maximum(rate.min, rate.scale / (rate.offset + visits))
        noise = PENALTY_STANDARD_ERRORS * self.progress.mean_abs_error * np.sqrt(step_size)
        self.weights.penalty[...] = noise * np.maximum(0, 1 - visits / threshold)

    def _replay_early_visits(self) -> None:
        q = self.weights
        steps, rows = self._buffer.steps, self._buffer.chronological_rows
        pairs = (steps.state[:, 0] * q.cells.shape[1] + steps.action)[rows]
        is_early = q.visits.take(pairs) <= MAX_EARLY_VISITS
        self._buffer = EarlyVisitBuffer.from_steps(select_steps(steps, rows[is_early]))
        sums, counts = np.zeros(q.cells.shape), np.zeros(q.cells.shape, np.int32)
        _replay_steps(q, self._buffer.steps, self.progress.average_rho, sums, counts)

    def state(self) -> CorrectedState:
        steps = select_steps(self._buffer.steps, self._buffer.chronological_rows)
        return CorrectedState(**asdict(super().state()), early_visits=steps)

    def load(self, state: CorrectedState) -> None:
        super().load(state)
        steps = state.early_visits if self._is_corrected else allocate_steps(0, self.problem)
        self._buffer = EarlyVisitBuffer.from_steps(steps)
        self._allocate_penalty()

    def _allocate_penalty(self) -> None:
        shape = self.problem.shape if self._is_corrected else (0, 0)
        if self.weights.penalty.shape != shape:
            self.weights = self.weights._replace(penalty=np.zeros(shape))


@jit
def _replay_steps(q: Weights, steps: Steps, rho: float, sums: Array, counts: Array) -> None:
    """Move each pair in `steps` halfway to its mean target. `sums` and `counts` must be zeros."""
    for t in range(len(steps.reward)):
        pair = steps.state[t, 0], steps.action[t]
        next_value = get_max_value(q, steps.next_state, t, steps.next_allowed)
        sums[pair] += steps.reward[t] - rho * steps.duration[t] + next_value
        counts[pair] += 1
    for t in range(len(steps.reward)):
        pair = steps.state[t, 0], steps.action[t]
        if counts[pair]:
            q.cells[pair] += (sums[pair] / counts[pair] - q.cells[pair]) / 2
            counts[pair] = 0
