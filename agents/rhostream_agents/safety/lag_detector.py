"""Detection of delayed action effects on a reading, through an unobserved state variable.

The guard credits each arm with its changes to the observed state. If an arm depletes an unobserved
variable, such as a floor's temperature, the cost is attributed to the other arm, which invalidates
the comparison.

This is a Granger test: do earlier actions predict a reading's change, beyond the state, its recent
history and the current action? Each step is differenced against its nearest neighbor with the
same action, which removes the effect of the state, even if that effect is nonlinear.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
lazy from scipy.spatial import KDTree

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import ACTOR, Array, Transitions

FIRST_TEST_STEP = 256
WINDOW_STEPS = 2048
# Tests are at most MAX_INTERVAL_STEPS apart, or INTERVAL_FRACTION of the step count if larger.
MAX_INTERVAL_STEPS = 1024
INTERVAL_FRACTION = 1 / 8
TIME_CONSTANT_STEPS = (2, 8, 32)
NEIGHBOR_BLOCK_STEPS = 32  # a neighbor is from another block, so that its history differs
MIN_ACTION_FRACTION = 0.03  # a test needs this fraction of steps without the most frequent action
MAX_ACTIONS = 4  # the most frequent actions get an indicator
# Earlier actions must explain MIN_EXPLAINED_VARIANCE of the variance of a reading's change, and at
# least SIGNIFICANCE_FACTOR / step count, which bounds the fraction explained by sampling noise.
MIN_EXPLAINED_VARIANCE = 0.04
SIGNIFICANCE_FACTOR = 40.0
STREAM_TIMEOUT_STEPS = 100_000  # the detector switches stream after this gap in its stream


class LagDetector(Schema):
    """Periodic tests on one stream's guarded steps. Arrays are replaced, never mutated."""

    lagged_field: int | None = None
    stream: int | None = None
    step_count: int = 0
    other_stream_steps: int = msgspec.field(
        default=0, name="foreign_steps"
    )  # the steps of other streams since the last step of `stream`
    next_test_step: int = msgspec.field(default=FIRST_TEST_STEP, name="next_test")
    # Each row holds a step's action, state and next state.
    window: Annotated[Array, ArraySpec(np.float64, None, None)] = msgspec.field(
        default_factory=lambda: np.zeros((0, 0))
    )

    def add_rows(self, rows: Transitions, fields: Sequence[Field]) -> None:
        if not any(field.kind == FieldKind.READING for field in fields):
            return
        remaining_rows = np.flatnonzero(rows.flags & ACTOR)
        # Stop testing once a full window has set `lagged_field`. A later window with a constant
        # action would clear it, although the unobserved variable still exists.
        while len(remaining_rows) and (
            self.lagged_field is None or self.next_test_step <= WINDOW_STEPS
        ):
            if self.stream is None or self.other_stream_steps >= STREAM_TIMEOUT_STEPS:
                self.stream = rows.stream.item(remaining_rows[0])
                self.other_stream_steps = 0
            scanned_count = min(len(remaining_rows), STREAM_TIMEOUT_STEPS - self.other_stream_steps)
            stream_rows = np.flatnonzero(rows.stream[remaining_rows[:scanned_count]] == self.stream)
            if len(stream_rows := stream_rows[: self.next_test_step - self.step_count]):
                scanned_count = stream_rows.item(-1) + 1
                self.other_stream_steps = 0
                self._add_stream_rows(rows, remaining_rows[stream_rows], fields)
            else:
                self.other_stream_steps += scanned_count
            remaining_rows = remaining_rows[scanned_count:]

    def _add_stream_rows(self, rows: Transitions, indices: Array, fields: Sequence[Field]) -> None:
        window_indices = indices[max(self.next_test_step - WINDOW_STEPS - self.step_count, 0) :]
        self.step_count += len(indices)
        if len(window_indices):
            columns = (
                rows.action[window_indices, None],
                rows.state[window_indices],
                rows.next_state[window_indices],
            )
            steps = np.concatenate(columns, axis=1)
            previous_steps = self.window.reshape(-1, steps.shape[1])
            self.window = np.concatenate([previous_steps, steps])[-WINDOW_STEPS:]
        if self.step_count == self.next_test_step:
            actions, states, next_states = np.split(self.window, [1, 1 + len(fields)], axis=1)
            self.lagged_field = find_lagged_field(fields, states, actions[:, 0], next_states)
            interval = max(
                min(self.step_count, MAX_INTERVAL_STEPS), INTERVAL_FRACTION * self.step_count
            )
            self.next_test_step += int(interval)


def find_lagged_field(
    fields: Sequence[Field], states: Array, actions: Array, next_states: Array
) -> int | None:
    """Return the index of a reading that earlier actions affect more than the current action."""
    labels, counts = np.unique(actions, return_counts=True)
    indicators = (actions[:, None] == labels[np.argsort(-counts)[1:MAX_ACTIONS]]).astype(float)
    if indicators.sum() < MIN_ACTION_FRACTION * len(actions):
        return None
    changes = _standardize_columns(next_states - states)
    states = _standardize_columns(states)
    earlier_actions = _compute_moving_averages(np.vstack([indicators[:1], indicators[:-1]]))
    controls = np.hstack([np.ones((len(states), 1)), states, _compute_moving_averages(states)])
    explained_by_action = _compute_explained_variance(
        changes, np.hstack([controls, earlier_actions]), indicators
    )

    neighbors = _find_neighbors(states, actions)
    differences = [
        (columns - columns[neighbors]) / np.sqrt(2)
        for columns in (changes, np.hstack([controls, indicators]), earlier_actions)
    ]
    explained_by_history = _compute_explained_variance(*differences)
    threshold = np.maximum(
        explained_by_action, max(MIN_EXPLAINED_VARIANCE, SIGNIFICANCE_FACTOR / len(states))
    )
    is_reading = [field.kind == FieldKind.READING for field in fields]
    is_lagged = (explained_by_history > threshold) & is_reading
    return int((explained_by_history * is_lagged).argmax()) if is_lagged.any() else None


def _standardize_columns(columns: Array) -> Array:
    std = columns.std(axis=0)
    is_constant = std <= 1e-9 * abs(columns).max(axis=0)
    return np.asarray((columns - columns.mean(axis=0)) / np.where(is_constant, np.inf, std))


def _compute_moving_averages(columns: Array) -> Array:
    """Return the exponential moving averages of each column, for each time constant."""
    kernels = [(1 - 1 / steps) ** np.arange(8 * steps) / steps for steps in TIME_CONSTANT_STEPS]
    centered = (columns - columns[0]).T
    return np.column_stack([np.convolve(c, k)[: len(c)] for k in kernels for c in centered])


def _find_neighbors(states: Array, actions: Array) -> Array:
    points = np.column_stack([states, 100 * actions])  # scaled so neighbors share an action
    is_odd = np.arange(len(points)) // NEIGHBOR_BLOCK_STEPS % 2 == 1
    neighbors = np.empty(len(points), int)
    for mask in (is_odd, ~is_odd):
        neighbors[mask] = np.flatnonzero(~mask)[KDTree(points[~mask]).query(points[mask])[1]]
    return neighbors


def _compute_explained_variance(targets: Array, controls: Array, regressors: Array) -> Array:
    """Return each target's decrease in mean squared error from adding `regressors` to the fit."""
    errors = [
        ((targets - design @ np.linalg.lstsq(design, targets)[0]) ** 2).mean(axis=0)
        for design in (controls, np.hstack([controls, regressors]))
    ]
    return np.asarray(errors[0] - errors[1])
