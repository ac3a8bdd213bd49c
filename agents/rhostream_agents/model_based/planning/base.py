"""The interface of planners and of the plans that they return."""

from typing import Protocol

from rhostream_agents.learner import Values
from rhostream_agents.model_based.models.base import DynamicsModel
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array


class Plan(Protocol):
    """An immutable solution of a model."""

    def compute_values(self, problem: Problem, states: Array) -> Values:
        """Return the action values in each row of raw `states`."""


class Planner[M: DynamicsModel, P: Plan](Protocol):
    def solve(self, model: M) -> P:
        """Plan on `model`. The result depends on nothing else, and any thread may call this."""
