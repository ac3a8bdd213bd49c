"""The steps that all planners with a linear value function share, and the plan that they return."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from rhostream_agents.features.basis_functions import (
    MIN_AVAILABILITY,
    Basis,
    Grid,
    LinearActionValueFunction,
    MaskedActionValueFunction,
    Weights,
)
from rhostream_agents.learner import Values
from rhostream_agents.model_based.config import ApproximatePlanningConfig
from rhostream_agents.model_based.models.base import FactoredModel
from rhostream_agents.model_based.planning.interpolation import interpolate_states
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, State

CHUNK_ROWS = 16_384


class ResidualStatistics(Schema):
    """Of a plan's TD errors: their mean and variance, and the variance of a block's mean."""

    mean: float
    variance: float = msgspec.field(name="square")
    block_mean_variance: float = msgspec.field(name="stretch_square")


class LinearPlan(Schema, tag="smooth", dict=True):
    """The planner leaves the last four fields blank, for the job that knows the fit."""

    behavior: LinearActionValueFunction = msgspec.field(name="acting")
    values: Weights  # these two are for the basis of `acting`
    availability: Weights = msgspec.field(
        name="open"
    )  # the probability that an action is allowed, and modeled
    rho: float
    discount: float
    terminal_value: float = msgspec.field(name="after_an_end")  # the value after a termination
    residual_statistics: ResidualStatistics = msgspec.field(name="usual")
    relevant_fields: list[int] = msgspec.field(
        name="relevant"
    )  # the fields on which rewards were found to depend
    exogenous_fields: list[int] = msgspec.field(name="exogenous")
    change_step: int = msgspec.field(
        name="changed_at"
    )  # the step from which the system is as it is now

    def compute_values(self, problem: Problem, states: Array) -> Values:
        basis = self.behavior.basis
        values, availability = np.empty((2, len(states), problem.actions))
        for rows in (
            slice(start, start + CHUNK_ROWS) for start in range(0, len(states), CHUNK_ROWS)
        ):
            if isinstance(basis, Grid):
                features = interpolate_states(basis, states[rows])
            else:
                features = basis.compute_features(states[rows])
            values[rows], availability[rows] = features @ self.values, features @ self.availability
        return _mask_values(values, availability)

    def compute_state_values(self, state: State) -> Values:
        basis = self.behavior.basis
        return _mask_values(
            *(basis.compute_scores(x, state)[None] for x in (self.values, self.availability))
        )

    @cached_property
    def greedy_function(self) -> LinearActionValueFunction:
        values = np.where(self.availability.any(axis=0), self.values, np.nan)
        return MaskedActionValueFunction(self.behavior.basis, values, 0.0, self.availability)


def _mask_values(values: Array, availability: Array) -> Values:
    values = np.where(availability > MIN_AVAILABILITY, values, np.nan)
    return Values(values, values)


class NodeSolution(NamedTuple):
    q: Array  # actions x nodes
    rho: float  # 0 for episodes
    discount: float
    terminal_value: float


class NodeMdp(ABC):
    """A model's predictions at finitely many states, called nodes."""

    basis: Basis
    nodes: Array
    visits: Array  # by node
    reward: Array  # actions x nodes
    masks: Array  # draws x actions x nodes

    @abstractmethod
    def solve_values(self, reward: Array, discount: float, is_episodic: bool) -> NodeSolution: ...

    @abstractmethod
    def fit_weights(self, node_values: Array) -> Array:
        """Return terms x actions: the weights that best reproduce actions x nodes."""


@dataclass(frozen=True)
class ApproximatePlanner[M: NodeMdp](ABC):
    """A `Planner` for a `FactoredModel`."""

    config: ApproximatePlanningConfig
    step_count: int  # exploration decays with it
    horizon: float | None = None  # in steps, if the objective is episodic

    @abstractmethod
    def discretize_model(self, model: FactoredModel) -> M: ...

    def solve(self, model: FactoredModel) -> LinearPlan:
        mdp = self.discretize_model(model)
        reward = self.penalize_extrapolation(model, mdp)
        discount = 1 - 1 / self.horizon if self.horizon else self.config.rate_discount
        greedy = mdp.solve_values(reward, discount, self.horizon is not None)
        optimistic_q = self.add_exploration_bonus(model, mdp, reward, greedy)
        return LinearPlan(
            behavior=self.build_behavior_function(model, mdp, optimistic_q),
            values=mdp.fit_weights(self.break_ties(model, mdp, greedy.q)),
            availability=mdp.fit_weights(mdp.masks.mean(axis=0)).astype(np.float32),
            rho=greedy.rho,
            discount=greedy.discount,
            terminal_value=greedy.terminal_value,
            residual_statistics=ResidualStatistics(0.0, 0.0, 0.0),
            relevant_fields=[],
            exogenous_fields=[],
            change_step=0,
        )

    def penalize_extrapolation(self, model: FactoredModel, mdp: M) -> Array:
        """Return the rewards, lowered where a controlled field is outside its observed range."""
        if model.has_reward_formula:
            return mdp.reward
        distance = np.zeros(len(mdp.nodes))
        for field in (field for field in model.fields if field.is_controlled and not field.period):
            x, low, high = mdp.nodes[:, field.column], field.values.min(), field.values.max()
            distance = np.maximum(distance, np.maximum(low - x, x - high) / (high - low or 1))
        return mdp.reward - self.config.extrapolation_penalty * get_reward_std(model) * distance**2

    def break_ties(self, model: FactoredModel, mdp: M, q: Array) -> Array:
        return q

    def add_exploration_bonus(
        self, model: FactoredModel, mdp: M, reward: Array, greedy: NodeSolution
    ) -> Array:
        return greedy.q

    def build_behavior_function(
        self, model: FactoredModel, mdp: M, q: Array
    ) -> LinearActionValueFunction:
        """Return the gaps and the regret budget for inverse gap weighting (Abe and Long, 1999)."""
        availability = mdp.masks.mean(axis=0)
        best = np.where(availability > 0, q, -np.inf).max(axis=0)
        mean_gaps = ((best - q) * availability).sum(axis=0) / availability.sum(axis=0)
        q = np.where(model.is_action_modeled[:, None], q, best - mean_gaps)
        config, n = self.config, self.step_count
        regret = float(mean_gaps @ mdp.visits / mdp.visits.sum())
        regret *= config.initial_regret / n + config.lasting_regret / math.sqrt(n)
        return LinearActionValueFunction(
            mdp.basis, mdp.fit_weights(q - best).astype(np.float32), regret
        )


def get_reward_std(model: FactoredModel) -> float:
    """Return the standard deviation of the later half of the training rewards."""
    return float(model.transitions.reward[len(model.transitions) // 2 :].std())
