"""The interface between dynamics models and the code that plans or simulates on them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from rhostream_agents.transitions import Array, Transitions


class Outcomes(NamedTuple):
    """A prediction for a batch of queries, each of which is a state and an action."""

    reward: Array  # by query: the expectation, or NaN if the model has no prediction
    duration: Array
    query_index: Array  # by outcome, like the remaining fields; ascending
    next_state: Array  # outcomes x fields; meaningless after a termination
    probability: Array
    termination_probability: Array  # given the outcome

    @property
    def continuation_probability(self) -> Array:
        return np.asarray(self.probability * (1 - self.termination_probability))


class DynamicsModel(Protocol):
    """An immutable fitted model, which any thread may query."""

    def predict_outcomes(self, states: Array, actions: Array | int) -> Outcomes:
        """Predict one step from each row of raw `states`, with an action for each or for all."""


class FieldSummary(NamedTuple):
    """What a planner needs to choose basis functions for one state field."""

    column: int
    values: Array  # all that were observed
    limits: tuple[float, float]
    period: float = 0.0
    is_categorical: bool = False
    is_integer: bool = False
    is_controlled: bool = True  # by actions, directly or indirectly; otherwise it is exogenous
    is_persistent: bool = False  # its change is predicted, so it may leave the observed range
    is_clock: bool = False
    is_exact: bool = False  # it moves from level to level without noise


class FactoredModel(DynamicsModel, Protocol):
    """A model that predicts any state, field by field, so that a planner chooses where to query."""

    @property
    def fields(self) -> Sequence[FieldSummary]:
        """The fields that are predicted, in ascending order. The others do not affect rewards."""

    @property
    def transitions(self) -> Transitions:
        """The training data."""

    @property
    def start_states(self) -> Array: ...

    @property
    def is_action_modeled(self) -> Array:
        """A boolean for each action: whether the data supports predictions for it."""

    @property
    def has_reward_formula(self) -> bool: ...

    @property
    def mean_outcome_count(self) -> float: ...

    def predict_masks(self, states: Array) -> Array:
        """Return draws x states x actions: equally likely masks on arrival in `states`."""

    def with_resolution(self, resolution: Sequence[float]) -> Self:
        """Return a model that merges outcomes closer than `resolution` in each of `fields`."""
