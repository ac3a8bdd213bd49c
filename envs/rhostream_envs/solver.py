"""Dynamic programming on a `Model`: the optimal policy, and the gain of any policy."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from rhostream_envs.errors import EnvError
from rhostream_envs.model import Array, Model

MAX_SWEEPS = 200_000
MAX_DENSE_STATES = 600


@dataclass(frozen=True)
class Solution:
    optimum: float  # the gain, or the discounted return, from the initial distribution
    policy: Array
    values: Array  # states x actions, NaN where not allowed


def solve(model: Model, discount: float | None = None) -> Solution:
    """Return the policy that maximizes the average reward, or the return at `discount`."""
    if discount is None:
        values = _run_relative_value_iteration(model)
        policy = np.nanargmax(values, axis=1)
        return Solution(optimum=compute_gain(model, policy), policy=policy, values=values)
    values = _run_discounted_value_iteration(model, discount)
    optimum = float(model.initial_distribution @ np.nanmax(values, axis=1))
    return Solution(optimum=optimum, policy=np.nanargmax(values, axis=1), values=values)


def _run_relative_value_iteration(model: Model) -> Array:
    """Return the differential action values, with the initial states' mean bias fixed at 0.

    Schweitzer's transformation equalizes the durations. Its step size is below the shortest
    duration, which also damps the oscillation of a periodic chain.
    """
    reward = np.where(model.allowed, model.compute_expectation(model.reward), np.nan)
    duration = np.where(model.allowed, model.compute_expectation(model.duration), np.nan)
    step_size = 0.8 * np.nanmin(duration)
    tolerance = 1e-12 * np.nanmax(abs(reward / duration))
    bias = gains = np.zeros(len(reward))
    for _ in range(MAX_SWEEPS):
        backup = reward + model.compute_expectation(model.get_next_values(bias))
        previous_gains = gains
        gains = np.nanmax((backup - bias[:, None]) / duration, axis=1)
        if _has_converged(model, gains, previous_gains, tolerance):
            values: Array = backup - gains[:, None] * duration
            return values
        bias = bias + step_size * (gains - model.initial_distribution @ gains)
    raise EnvError(f"value iteration did not converge within {MAX_SWEEPS:,} sweeps")


def _has_converged(model: Model, gains: Array, previous_gains: Array, tolerance: float) -> bool:
    if np.ptp(gains) <= tolerance:  # every state can reach the best recurrent class
        return True
    # In a multichain model the gains differ: each must be stationary, and no action may raise it.
    if abs(gains - previous_gains).max() > tolerance / 100:
        return False
    expected_gains = model.compute_expectation(model.get_next_values(gains))
    next_gains = np.where(model.allowed, expected_gains, -np.inf)
    return bool((next_gains.max(axis=1) - gains).max() <= 1000 * tolerance)


def _run_discounted_value_iteration(model: Model, discount: float) -> Array:
    reward = np.where(model.allowed, model.compute_expectation(model.reward), np.nan)
    outcome_discounts = discount**model.duration * ~model.terminated
    state_values = np.zeros(len(reward))
    for _ in range(MAX_SWEEPS):
        next_values = outcome_discounts * state_values[model.next_state]
        values: Array = reward + model.compute_expectation(next_values)
        previous_values = state_values
        state_values = np.nanmax(values, axis=1)
        if abs(state_values - previous_values).max() <= 1e-14 * abs(state_values).max():
            return values
    raise EnvError(f"the return has no limit at discount {discount:g}; use a lower one")


def compute_gain(model: Model, policy: Array) -> float:
    """Return the long-run reward per unit of time of `policy`, from the initial distribution.

    `policy` has an action or a row of probabilities for each state. Where it has no allowed action
    (-1, for example), the allowed actions are equally likely.
    """
    state_count, action_count = model.allowed.shape
    weights = policy if policy.ndim == 2 else policy[:, None] == np.arange(action_count)
    weights = weights * model.allowed
    weights = np.where(weights.any(axis=1, keepdims=True), weights, model.allowed)
    action_probabilities = weights / weights.sum(axis=1, keepdims=True)
    expectations = map(model.compute_expectation, (model.reward, model.duration))
    step_means = np.stack([(action_probabilities * table).sum(1) for table in expectations])
    probabilities = action_probabilities.ravel()[model.pair_index] * model.probability
    average = _average_by_squaring if state_count <= MAX_DENSE_STATES else _average_by_iteration
    reward, duration = average(model, probabilities, step_means)
    return float(model.initial_distribution @ (reward / duration))


def _average_by_squaring(model: Model, probabilities: Array, step_means: Array) -> Array:
    """Return the long-run average of each row of `step_means`, from each state.

    `probabilities` has each outcome's probability under the policy, given the outcome's state.
    """
    state_count, action_count = model.allowed.shape
    states = model.pair_index // action_count
    matrix: Array = np.bincount(
        states * state_count + model.next_state, probabilities * ~model.terminated, state_count**2
    ).reshape(state_count, state_count)
    restart_probabilities = np.bincount(states, probabilities * model.terminated, state_count)
    matrix = matrix + np.outer(restart_probabilities, model.initial_distribution)
    matrix = (matrix + np.eye(state_count)) / 2  # a lazy chain is aperiodic, so its powers converge
    for _ in range(40):
        matrix = matrix @ matrix
        matrix /= matrix.sum(axis=1, keepdims=True)
    return step_means @ matrix.T


def _average_by_iteration(model: Model, probabilities: Array, step_means: Array) -> Array:
    """Compute the result of `_average_by_squaring` by power iteration on a sparse matrix."""
    state_count, action_count = model.allowed.shape
    states = model.pair_index // action_count
    matrix = csr_array(
        (probabilities * ~model.terminated, (states, model.next_state)), (state_count, state_count)
    )
    restart_probabilities = np.bincount(states, probabilities * model.terminated, state_count)
    tolerance = 1e-12 * abs(step_means).max(axis=1)
    means = step_means
    for _ in range(MAX_SWEEPS):
        next_means = np.stack(
            [
                matrix @ row + restart_probabilities * (model.initial_distribution @ row)
                for row in means
            ]
        )
        if (abs(next_means - means).max(axis=1) <= tolerance).all():
            return means
        means = (means + next_means) / 2
    raise EnvError(f"the policy's gain did not converge within {MAX_SWEEPS:,} sweeps")
