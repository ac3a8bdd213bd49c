"""The expected reward: any formula, a spline for the remainder, and rare large rewards."""

from collections.abc import Set

import numpy as np

from rhostream_agents.features.fields import FieldKind
from rhostream_agents.model_based.config import RegressionModelConfig
from rhostream_agents.model_based.models.decision_tree import ProbabilityTree
from rhostream_agents.model_based.models.field_dynamics import ClippedSpline, find_inliers
from rhostream_agents.model_based.models.inputs import InputLayout
from rhostream_agents.model_based.models.mars import fit_spline
from rhostream_agents.model_based.models.splines import CandidateFactors, Input, Shape, Spline
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array, Transitions


class RewardModel:
    """It is linear in the next state: sales leave the stock, so their errors cancel in a plan."""

    def __init__(
        self,
        problem: Problem,
        layout: InputLayout,
        data: Transitions,
        config: RegressionModelConfig,
    ) -> None:
        """The rewards of `data` are what the formula, if any, leaves unexplained."""
        self._formulas = problem.formulas
        self._config = config
        columns = layout.build_columns(data.state, data.action, np.arange(len(data)))
        first = len(columns)  # the inputs from here on are the next state
        inputs = layout.describe_columns(columns) + [
            Input(
                x,
                (Shape.EQUALS if field.kind == FieldKind.LABELS else Shape.LINE,),
                is_additive=True,
            )
            for field, x in zip(problem.fields, data.next_state.T, strict=True)
        ]
        candidates = CandidateFactors(inputs, config.spline)
        next_inputs = set(range(first, len(inputs)))
        periodic = {first + n for n, f in enumerate(problem.fields) if f.kind == FieldKind.PERIODIC}
        # A line in the next state would mistake a rare cost for the price of whatever goes with it.
        is_common = self._find_common_rewards(candidates, data.reward, next_inputs)
        self.mean = ClippedSpline.from_target(candidates, data.reward, is_common, periodic)
        self._step_part, self._next_part = (
            _extract_terms(self.mean.spline, first, is_next) for is_next in (False, True)
        )
        self.residuals = data.reward - self.mean.predict_values(candidates.columns)
        self._max_reward = float(data.reward.max())
        self._ranges = [(x.min(), x.max()) for x in columns[: layout.action]]
        self.fields = layout.get_fields(self._step_part.inputs)
        self._rare_size: ClippedSpline | None = None
        if not is_common.all():  # a tree needs fewer examples than a spline to find a risk
            excluded = next_inputs | {layout.time}
            size = ClippedSpline.from_target(candidates, self.residuals, ~is_common, excluded)
            self._rare_size = size
            self._risk = ProbabilityTree.from_events(columns[: layout.time], ~is_common)
            self.residuals -= self._risk.predict_probabilities(columns) * size.predict_values(
                columns
            )
            self.fields |= layout.get_fields(self._risk.tree.inputs | size.spline.inputs)
        self.fields |= self._next_part.inputs | problem.formulas.field_indices

    def _find_common_rewards(
        self, candidates: CandidateFactors, target: Array, excluded: Set[int]
    ) -> Array:
        """Return which rewards are not extreme, or follow from the trend of those that are not."""
        config = self._config
        threshold = config.rare_reward_z * target.std()
        size = abs(target - np.median(target))
        is_common = size <= max(threshold, 2 * np.quantile(size, config.field.outlier_quantile))
        if not is_common.all():
            trend = fit_spline(candidates, target, is_common, excluded).predict_values(
                candidates.columns
            )
            is_common |= find_inliers(target - trend, threshold, config.field)
        return np.asarray(is_common)

    def predict_rewards(
        self, columns: list[Array], steps: tuple[Array, Array, Array], query: Array, weight: Array
    ) -> Array:
        """`columns` has a row for each query; `steps` (state, action, next state) each outcome."""
        # Beyond the observed states, the spline is trusted only where it gets worse.
        clipped = [x.clip(*ends) for x, ends in zip(columns, self._ranges, strict=False)]
        at_boundary = self._step_part.predict_values([*clipped, *columns[len(clipped) :]])
        if self._next_part.terms:  # the next state shifts too, or their terms would not cancel
            at_boundary += self._next_part.predict_values(clipped) - self._next_part.predict_values(
                columns
            )
        rewards = np.minimum(self._step_part.predict_values(columns), at_boundary)
        if self._next_part.terms:
            rewards += np.bincount(query, weight * self._next_part.predict_values(list(steps[2].T)))
        # A prediction may be far worse than any observed reward, but never better.
        low, high = self.mean.low, self.mean.high
        rewards = rewards.clip(low - self._config.max_reward_shortfall * (high - low), high)
        if self._rare_size:
            rewards += self._risk.predict_probabilities(columns) * self._rare_size.predict_values(
                columns
            )
            rewards = np.minimum(rewards, self._max_reward)
        if self._formulas.reward:
            rewards += np.bincount(query, weight * self._formulas.compute_rewards(*steps))
        return np.asarray(rewards)


def _extract_terms(spline: Spline, first: int, is_next: bool) -> Spline:
    """Return the terms in the next state, whose inputs start at `first`; or all the others."""
    is_selected = [bool(term and term[0].input >= first) == is_next for term in spline.terms]
    terms = [
        tuple(factor._replace(input=factor.input - first * is_next) for factor in spline.terms[n])
        for n in np.flatnonzero(is_selected)
    ]
    return Spline(terms, spline.weights[is_selected])
