"""The maximum-likelihood model of a finite MDP: how often each outcome followed each pair."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rhostream_agents.model_based.config import TabularModelConfig
from rhostream_agents.model_based.models.base import Outcomes
from rhostream_agents.model_based.models.counts import (
    MASK_BITS,
    NODE_BITS,
    NODE_MASK,
    Counts,
    D,
    N,
    R,
)
from rhostream_agents.model_based.models.exogenous import ExogenousFactor, find_exogenous_factor
from rhostream_agents.model_based.models.graph import TransitionGraph
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array


@dataclass(frozen=True)
class TabularModel:
    """A `DynamicsModel`. It is cheap to create, and defers its work to the thread that plans."""

    problem: Problem
    config: TabularModelConfig
    closed_counts: Counts
    count_pending: Callable[[], Counts]
    get_masks: Callable[[Array], Array]  # of nodes
    reward_offset: float  # subtracted from the counted rewards, for each unit of duration
    reward_span: float
    horizon: float | None  # in steps, if the objective is episodic
    step_count: int  # since the last change
    sampled_mask_fraction: float  # of the steps

    @cached_property
    def _counts(self) -> Counts:
        return self.closed_counts + self.count_pending()

    def predict_outcomes(self, states: Array, actions: Array | int) -> Outcomes:
        """Return the observed outcomes. A pair that was never tried has none."""
        problem, counts = self.problem, self._counts
        pairs = problem.features.encode(states)[:, 0] * problem.actions + actions
        starts, ends = (counts.keys.searchsorted(x << NODE_BITS) for x in (pairs, pairs + 1))
        query = np.repeat(np.arange(len(pairs)), ends - starts)
        edges = np.arange(len(query)) + (ends - np.cumsum(ends - starts))[query]
        sums = counts.sums[:, edges]
        visits, reward, duration = (np.bincount(query, sums[x], len(pairs)) for x in (N, R, D))
        visits = np.where(visits, visits, np.nan)
        next_row = (counts.keys[edges] & NODE_MASK) >> MASK_BITS
        return Outcomes(
            reward=(reward + self.reward_offset * duration) / visits,
            duration=duration / visits,
            query_index=query,
            next_state=problem.get_bin_centers(next_row % problem.features.row_count),
            probability=sums[N] / visits[query],
            termination_probability=1.0 * (next_row == problem.features.row_count),
        )

    def build_graph(self) -> TransitionGraph:
        """Build all observed pairs and their outcomes, in the objective's unit of time."""
        counts = self.closed_counts + self.count_pending()  # not cached: the model outlives a plan
        if self.horizon:
            restart_state = self.problem.features.row_count
            counts = counts.convert_to_episodes(self.reward_offset, restart_state, self.horizon)
        prior_pairs = self.config.prior_stochastic_pairs
        return TransitionGraph(counts, self.problem.actions, self._get_allowed, prior_pairs)

    def find_exogenous_factor(self, graph: TransitionGraph) -> ExogenousFactor | None:
        return find_exogenous_factor(graph, self.problem.features.row_count, self.config)

    def _get_allowed(self, nodes: Array) -> Array:
        problem, masks = self.problem, self.get_masks(nodes)
        if (
            problem.formulas.allow and problem.is_discrete
        ):  # otherwise it was applied before counting
            is_real = nodes >> MASK_BITS != problem.features.row_count
            states = problem.get_bin_centers(nodes[is_real] >> MASK_BITS)
            masks[is_real] = problem.formulas.restrict_masks(states, masks[is_real])
        return masks
