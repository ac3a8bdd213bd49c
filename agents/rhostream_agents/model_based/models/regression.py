"""A dynamics model on raw readings, fitted to a sample of transitions.

A numeric field's next value is a spline's prediction plus the residual of a real transition in
similar conditions. All fields take their residuals, and labels their next values, from the same
transition, so an event that moves several fields stays one event.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rhostream_agents.model_based.config import RegressionModelConfig
from rhostream_agents.model_based.models.base import FieldSummary, Outcomes
from rhostream_agents.model_based.models.decision_tree import (
    DecisionTree,
    ProbabilityTree,
    fit_tree,
)
from rhostream_agents.model_based.models.field_dynamics import ClippedSpline, FieldDynamics
from rhostream_agents.model_based.models.inputs import InputLayout
from rhostream_agents.model_based.models.rewards import RewardModel
from rhostream_agents.model_based.models.scenarios import Scenarios
from rhostream_agents.model_based.models.splines import CandidateFactors, Term
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import EPISODE_END, TERMINATED, Array, Transitions

SIGNIFICANT_DIGITS = 12
MAX_MASK_COLUMNS = 32
MAX_START_STATES = 500
MAX_SEARCHED_FIELDS = 16


@dataclass(frozen=True)
class RegressionModel:
    """A `FactoredModel`. A field that does not affect rewards is predicted as its median."""

    problem: Problem
    config: RegressionModelConfig
    transitions: Transitions
    layout: InputLayout
    rewards: RewardModel
    duration: ClippedSpline
    termination: ProbabilityTree
    mask_tree: DecisionTree
    dynamics: list[FieldDynamics]  # this, `fields` and the columns of `residuals` correspond
    fields: list[FieldSummary]
    residuals: Array
    residual_tree: DecisionTree
    leaves: Array  # of each transition
    median_state: Array
    has_reward_signal: bool  # whether any field was found to affect rewards
    resolution: Sequence[float] | float = 0.0

    def predict_outcomes(self, states: Array, actions: Array | int) -> Outcomes:
        columns = self.layout.build_columns(states, actions)
        query, scenario = self._scenarios.expand_leaves(self.residual_tree.find_leaves(columns))
        next_state = np.empty((len(query), len(self.median_state)), order="F")
        next_state[:] = self.median_state
        for field, dynamics, residuals in zip(
            self.fields, self.dynamics, self._scenarios.residuals.T, strict=True
        ):
            values = dynamics.predict_mean(states, columns)[query] + residuals[scenario]
            next_state[:, field.column] = dynamics.field.wrap_values(values).clip(*field.limits)
        probability = self._scenarios.probabilities[scenario]
        state, action = states[query], np.broadcast_to(actions, len(states))[query]
        return Outcomes(
            reward=self.rewards.predict_rewards(
                columns, (state, action, next_state), query, probability
            ),
            duration=self.duration.predict_values(columns),
            query_index=query,
            next_state=next_state,
            probability=probability,
            termination_probability=self.termination.predict_probabilities(
                [*next_state.T, action, *state.T]
            ),
        )

    def predict_masks(self, states: Array) -> Array:
        """Draw masks that were observed in similar states, without the unmodeled actions."""
        masks = np.ones((1, len(states), self.problem.actions), bool)
        data, draw_count = self.transitions, self.config.mask_draw_count
        continues = data.flags & TERMINATED == 0
        if not (observed := data.next_allowed[continues]).all():
            leaf, query_leaf = (
                self.mask_tree.find_leaves(list(x.T)) for x in (data.next_state[continues], states)
            )
            order = np.lexsort((*np.packbits(observed, axis=1).T, leaf))
            counts = np.bincount(leaf)
            ranks = (np.arange(draw_count)[:, None] + 0.5) / draw_count * counts[query_leaf]
            masks = observed[order[(np.cumsum(counts) - counts)[query_leaf] + ranks.astype(int)]]
            masks = masks[:1] if (masks == masks[0]).all() else masks
        masks = np.array([self.problem.formulas.restrict_masks(states, draw) for draw in masks])
        modeled = masks & self.is_action_modeled
        return np.where(modeled.any(axis=2, keepdims=True), modeled, masks)

    def with_resolution(self, resolution: Sequence[float]) -> RegressionModel:
        return replace(self, resolution=resolution)

    @cached_property
    def _scenarios(self) -> Scenarios:
        is_label = np.array([field.is_categorical for field in self.fields])
        units = [x.resolution / (1 + x.field.is_integer) for x in self.dynamics]
        scale = np.where(is_label, 1, np.maximum(units, self.resolution))
        return Scenarios(self.residuals, self.leaves, scale, is_label, self.config)

    @property
    def mean_outcome_count(self) -> float:
        return self._scenarios.mean_count

    @property
    def has_reward_formula(self) -> bool:
        return self.problem.formulas.reward is not None

    @cached_property
    def is_action_modeled(self) -> Array:
        """For each action, whether it was taken or, among many numbers, lies between taken ones."""
        problem = self.problem
        is_taken = np.bincount(self.transitions.action, minlength=problem.actions) > 0
        if not problem.action_values or problem.actions <= self.config.spline.max_parent_actions:
            return is_taken
        values = np.array(problem.action_values)
        return np.asarray((values >= values[is_taken].min()) & (values <= values[is_taken].max()))

    @property
    def start_states(self) -> Array:
        """The first state, and the states in which later episodes began."""
        order = np.argsort(self.transitions.stream, kind="stable")
        starts = order[1:][self.transitions.flags[order[:-1]] & EPISODE_END != 0]
        return np.asarray(self.transitions.state[np.append(0, starts)[-MAX_START_STATES:]])

    @property
    def terms(self) -> list[Term]:
        """The non-constant terms of all splines."""
        means = [self.rewards.mean, self.duration, *(x.mean for x in self.dynamics if x.mean)]
        return [term for mean in means for term in mean.spline.terms[1:]]

    @property
    def change_row(self) -> int:
        """The row of `transitions` from which no mean depends on the time."""
        knots = (f.knot for term in self.terms for f in term if f.input == self.layout.time)
        return max((int(knot) + 1 for knot in knots), default=0)

    def iter_residuals(self) -> Iterator[tuple[Array, float]]:
        """Yield the residuals and the target's variance, for the reward and each numeric field."""
        yield self.rewards.residuals, float(self.transitions.reward.var())
        for dynamics, residuals in zip(self.dynamics, self.residuals.T, strict=True):
            if dynamics.mean is not None:
                yield residuals, dynamics.target_std**2


def fit_regression_model(
    problem: Problem, data: Transitions, detect_changes: bool, config: RegressionModelConfig
) -> RegressionModel:
    formula_rewards = problem.formulas.compute_rewards(data.state, data.action, data.next_state)
    remainder = data.reward - formula_rewards
    remainder[abs(remainder) <= 1e-9 * abs(formula_rewards)] = 0
    data = _round_states(data)
    layout = InputLayout(problem, detect_changes, config.spline)
    search = _FieldSearch(problem, layout, data, config)
    rewards = RewardModel(problem, layout, replace(data, reward=remainder), config)
    duration = ClippedSpline.from_target(search.candidates, data.duration)
    is_terminal = data.flags & TERMINATED != 0
    columns = [*data.next_state.T, data.action.astype(float), *data.state.T]
    termination = ProbabilityTree.from_events(columns, is_terminal)
    mask_tree = _fit_mask_tree(data.next_state[~is_terminal], data.next_allowed[~is_terminal])
    reward_fields = rewards.fields | layout.get_fields(duration.spline.inputs) | mask_tree.inputs
    reward_fields |= {n % layout.time for n in termination.tree.inputs} - {layout.action}
    residual_tree = search.fit_closure(reward_fields or search.find_controlled_fields())
    leaves = residual_tree.find_leaves(search.candidates.columns)
    indices = sorted(search.dynamics)
    return RegressionModel(
        problem=problem,
        config=config,
        transitions=data,
        layout=layout,
        rewards=rewards,
        duration=duration,
        termination=termination,
        mask_tree=mask_tree,
        dynamics=[search.dynamics[n] for n in indices],
        fields=[search.dynamics[n].build_summary(n in search.controlled) for n in indices],
        residuals=np.column_stack([search.center_residuals(n, leaves) for n in indices]),
        residual_tree=residual_tree,
        leaves=leaves,
        median_state=np.quantile(data.state, 0.5, axis=0, method="nearest"),
        has_reward_signal=bool(reward_fields),
    )


class _FieldSearch:
    """Finds the fields that must be predicted, and which of them the actions control."""

    def __init__(
        self,
        problem: Problem,
        layout: InputLayout,
        data: Transitions,
        config: RegressionModelConfig,
    ) -> None:
        self._fields = problem.fields
        self._layout = layout
        self._data = data
        self._config = config
        columns = layout.build_columns(data.state, data.action, np.arange(len(data)))
        self.candidates = CandidateFactors(layout.describe_columns(columns), config.spline)
        self._cache: dict[tuple[int, frozenset[int]], FieldDynamics] = {}
        self.dynamics: dict[int, FieldDynamics] = {}
        self.controlled: set[int] = set()

    def find_controlled_fields(self) -> set[int]:
        """Return the fields to explore while all rewards are equal."""
        self._fit_with_ancestors(set(range(min(len(self._fields), MAX_SEARCHED_FIELDS))))
        return set(self.controlled) or {0}

    def fit_closure(self, fields: set[int]) -> DecisionTree:
        """Fit `fields` and all that their means or residuals need; return the residual tree."""
        while True:
            self._fit_with_ancestors(fields)
            tree = self._fit_residual_tree()
            fields = fields | self._layout.get_fields(tree.inputs)
            if fields <= self.dynamics.keys():
                return tree

    def _fit_field(self, index: int, excluded: Set[int] = frozenset()) -> FieldDynamics:
        if (key := (index, frozenset(excluded))) not in self._cache:
            self._cache[key] = FieldDynamics(
                self._fields[index],
                index,
                self._data,
                self.candidates,
                excluded,
                self._config.field,
            )
        return self._cache[key]

    def _fit_with_ancestors(self, fields: set[int]) -> None:
        """Fit `fields`, and all fields on which their means depend.

        A policy follows the weather, so the weather seems to follow the policy. A field counts as
        controlled only if it is clearly predicted better with the action and the controlled fields.
        """
        layout, queue = self._layout, sorted(fields)
        self.dynamics = {}
        while queue:
            index = queue.pop(0)
            dynamics = self._fit_field(index)
            controls = {layout.action} | layout.get_inputs(self.controlled)
            is_label = dynamics.mean is None
            if index not in self.controlled and (is_label or dynamics.inputs & controls):
                exogenous = self._fit_field(index, controls)
                is_driven = dynamics.is_driven_by(layout.action, self.candidates.columns)
                if is_label or is_driven or dynamics.is_more_accurate_than(exogenous):
                    self.controlled.add(index)
                    return self._fit_with_ancestors(fields)  # others may depend on this field
                dynamics = exogenous
            self.dynamics[index] = dynamics
            queue += sorted(layout.get_fields(dynamics.inputs) - self.dynamics.keys() - set(queue))
        self.controlled &= self.dynamics.keys()

    def _fit_residual_tree(self) -> DecisionTree:
        layout, config = self._layout, self._config
        fields = [*self.controlled, *self.dynamics.keys() - self.controlled]
        classes = [self.dynamics[n].classify_residuals() for n in fields]
        controlled_count = sum(part.shape[1] for part in classes[: len(self.controlled)])
        controls = [layout.action, *self.controlled] if self.controlled else []
        # A field that moves no mean may still change a variance, but it makes a grid coarser.
        irrelevant = set(range(layout.action)) - self.dynamics.keys()
        return fit_tree(
            dict(enumerate(self.candidates.columns[: layout.time])),
            np.hstack(classes),
            config.min_leaf_rows,
            output_limits=dict.fromkeys(controls, controlled_count),
            penalties=dict.fromkeys(irrelevant, config.irrelevant_field_penalty),
        )

    def center_residuals(self, index: int, leaves: Array) -> Array:
        """Subtract each leaf's mean residual, unless it is a significant bias of the spline."""
        dynamics = self.dynamics[index]
        if dynamics.mean is None:
            return dynamics.residuals
        leaf, residuals = leaves[dynamics.is_inlier], dynamics.residuals[dynamics.is_inlier]
        count = np.maximum(np.bincount(leaf, minlength=leaves.max() + 1), 1)
        mean, square = (np.bincount(leaf, residuals**p, len(count)) / count for p in (1, 2))
        is_noise = mean**2 * count < self._config.leaf_bias_z**2 * (square - mean**2)
        is_noise |= index not in self.controlled
        return np.asarray(dynamics.residuals - (mean * is_noise)[leaves] * dynamics.is_inlier)


def _fit_mask_tree(states: Array, masks: Array) -> DecisionTree:
    varying = np.flatnonzero(~masks.all(axis=0))
    if not len(varying):
        return fit_tree({}, np.zeros((1, 1)))
    stride = len(varying) // MAX_MASK_COLUMNS + 1
    return fit_tree(dict(enumerate(states.T)), masks[:, varying[::stride]])


def _round_states(data: Transitions) -> Transitions:
    """Remove the rounding errors of sums, which would make one level look like several."""
    magnitudes = np.maximum(abs(data.state).max(axis=0), 1e-100)
    scales = 10.0 ** (SIGNIFICANT_DIGITS - np.ceil(np.log10(magnitudes)))
    state, next_state = (np.round(x * scales) / scales for x in (data.state, data.next_state))
    return replace(data, state=state, next_state=next_state)
