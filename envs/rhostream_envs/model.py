"""An environment's dynamics as arrays, for the solver."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from rhostream_envs.errors import EnvError
from rhostream_envs.task import State, Task

type Array = NDArray[Any]

MAX_PAIRS = 4_000_000  # state-action pairs
MAX_QUICK_SOLVE_PAIRS = 40_000  # the limit for commands that solve a model only as a reference
_OUTCOME_DTYPE = np.dtype("i8, f8, i8, f8, f8, ?")  # the per-outcome fields of `Model`, in order


@dataclass(frozen=True)
class Model:
    """A finite semi-Markov decision process. A `Task`'s states are indexed in row-major order."""

    initial_distribution: Array
    allowed: Array  # states x actions
    # The remaining arrays have one entry per outcome.
    pair_index: Array  # state * action_count + action
    probability: Array
    next_state: Array
    reward: Array
    duration: Array
    terminated: Array

    def compute_expectation(self, outcome_values: Array) -> Array:
        """Return the expectation of `outcome_values` for each state and action."""
        sums = np.bincount(self.pair_index, self.probability * outcome_values, self.allowed.size)
        return sums.reshape(self.allowed.shape)

    def get_next_values(self, state_values: Array) -> Array:
        """Return the value of each outcome's next state. Termination starts a new episode."""
        initial_value = self.initial_distribution @ state_values
        return np.where(self.terminated, initial_value, state_values[self.next_state])


def model_of(env: gymnasium.Env[Any, Any], max_pairs: int = MAX_PAIRS) -> Model:
    """Build the model of a `Task`, or of a Gymnasium toy-text environment from its table `P`."""
    base_env: Any = env.unwrapped
    if isinstance(base_env, Task):
        return _build_task_model(base_env, max_pairs)
    if hasattr(base_env, "P") and hasattr(base_env, "initial_state_distrib"):
        return _build_toy_text_model(base_env)
    raise EnvError(
        f"{type(base_env).__name__} has no model to solve: it would have to subclass "
        "rhostream_envs.task.Task, or have the attributes P and initial_state_distrib"
    )


def _build_task_model(task: Task, max_pairs: int) -> Model:
    if task.noise_field_count:
        raise EnvError("fields of noise do not change the optimum: solve it without them")
    action_count = len(task.action_labels)
    if (pair_count := math.prod(map(len, task.field_ranges)) * action_count) > max_pairs:
        raise EnvError(
            f"it has {pair_count:,} pairs of state and action; the limit is {max_pairs:,}"
        )
    indices = {state: index for index, state in enumerate(task.iter_states())}
    initial_distribution = np.zeros(len(indices))
    for probability, state in task.starts():
        initial_distribution[_get_state_index(indices, state, "starts")] += probability

    def iter_rows() -> Iterator[tuple[Any, ...]]:
        for state, index in indices.items():
            for action in task.allowed(state):
                pair_index = index * action_count + action
                for probability, next_state, reward, duration in task.outcomes(state, action):
                    if probability > 0:
                        next_index = _get_state_index(indices, next_state, state)
                        yield pair_index, probability, next_index, reward, duration, False

    return _build_model(iter_rows(), initial_distribution, len(indices), action_count)


def _get_state_index(indices: dict[State, int], state: Any, origin: State | str) -> int:
    if not isinstance(state, tuple) or state not in indices:
        raise EnvError(
            f"{origin} leads to {state!r}, which is not a state: a state is a tuple of integers, "
            f"from {min(indices)} to {max(indices)}"
        )
    return indices[state]


def _build_toy_text_model(env: Any) -> Model:
    action_count = int(env.action_space.n)
    rows = (
        (state * action_count + action, probability, next_state, reward, 1.0, terminated)
        for state, outcomes_by_action in env.P.items()
        for action, outcomes in outcomes_by_action.items()
        for probability, next_state, reward, terminated in outcomes
    )
    initial_distribution = np.asarray(env.initial_state_distrib, float)
    return _build_model(rows, initial_distribution, int(env.observation_space.n), action_count)


def _build_model(
    rows: Iterable[tuple[Any, ...]],
    initial_distribution: Array,
    state_count: int,
    action_count: int,
) -> Model:
    """Build a model from `_OUTCOME_DTYPE` rows, whose probabilities must sum to 1 for each pair."""
    table = np.fromiter(rows, _OUTCOME_DTYPE)
    pair_indices, probabilities, *columns = (
        table[name].copy() for name in _OUTCOME_DTYPE.names or ()
    )
    pair_count = state_count * action_count
    totals = np.bincount(pair_indices, probabilities, pair_count).reshape(state_count, action_count)
    invalid_pairs = np.argwhere((totals > 0) & (abs(totals - 1) > 1e-9))
    if len(invalid_pairs):
        state, action = invalid_pairs[0]
        raise EnvError(
            f"the outcomes of state {state}, action {action} have probabilities that sum to "
            f"{totals[state, action]:g}, not 1"
        )
    return Model(initial_distribution, totals > 0, pair_indices, probabilities, *columns)
