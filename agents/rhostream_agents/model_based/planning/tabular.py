"""Optimistic planning on the counts, and acting on the result.

With n visits and L = ln(2 + steps), a pair's exploration bonus is

    noise_scale * sqrt(Var[r + value(next)] * L / n)  +  span * min((m / n)^3, unseen_scale * m / n)

The first term covers noise. The second covers outcomes that were never observed: it outweighs any
reward up to the target of m visits, and then decays fast. m grows with the steps available for each
pair, so a small task is searched deeply and a large one is first searched widely. Both m and that
term shrink where repeated visits have nearly always agreed.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit
from rhostream_agents.learner import Values
from rhostream_agents.model_based.config import ModelBasedConfig
from rhostream_agents.model_based.models.counts import D, N, R
from rhostream_agents.model_based.models.graph import TransitionGraph
from rhostream_agents.model_based.models.tabular import TabularModel
from rhostream_agents.model_based.planning.policy_iteration import FiniteMdp, Solution
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import TERMINATED, Array, Transitions
from rhostream_agents.uniform import create_nan_table

BONUS_DECAY = 3  # the exponent above

_ByPair = Annotated[Array, ArraySpec(np.float64, "entries", may_be_empty=True)]


class TabularPlan(Schema, tag="table"):
    pairs: Annotated[Array, ArraySpec(np.int64, None)]  # state * actions + action
    visits: _ByPair  # these have one more entry, for the unknown pair
    values: _ByPair
    preferences: _ByPair
    bonus: _ByPair  # of a behavior plan: the part of `preferences` that is for unseen outcomes
    rho: float  # of `preferences`
    errors: _ByPair  # of an evaluation plan: the standard errors of `values`

    @classmethod
    def create_empty(cls) -> TabularPlan:
        unknown = np.zeros(1)
        return cls(np.zeros(0, np.int64), unknown, unknown, unknown, unknown, 0.0, unknown)

    def compute_values(self, problem: Problem, states: Array) -> Values:
        return Values(*self.look_up(problem, states, self.values, self.preferences))

    def look_up(self, problem: Problem, states: Array, *columns: Array) -> list[Array]:
        """Return each of `columns` as states x actions, with NaN for untried pairs."""
        pairs = problem.features.encode(states) * problem.actions + np.arange(problem.actions)
        index = np.searchsorted(self.pairs, pairs)
        is_tried = np.append(self.pairs, -1)[index] == pairs
        return [np.where(is_tried, column[index], np.nan) for column in columns]

    def build_table(self, problem: Problem, column: Array) -> Array:
        table = create_nan_table(problem)
        is_real = self.pairs < table.size
        table.ravel()[self.pairs[is_real]] = column[:-1][is_real]
        return table


@dataclass(frozen=True)
class PolicyIterationPlanner:
    """A `Planner`. Its plan's `values` are those of the model, and its `preferences` optimistic."""

    config: ModelBasedConfig
    warm_start: TabularPlan
    learner_fraction: float = 1.0  # of the steps; a baseline's steps cannot be spent on exploring
    plans_detours: bool = True  # a baseline would soon undo a detour to an unexplored pair

    def solve(self, model: TabularModel) -> TabularPlan:
        config, graph = self.config.optimism, model.build_graph()
        exogenous = model.find_exogenous_factor(graph)
        sums = graph.sums[[N, R, D]]
        mdp = FiniteMdp(graph, sums, config.prior_count, self.config.policy_iteration, exogenous)
        nearest = np.append(np.searchsorted(self.warm_start.pairs, graph.pair_ids), -1)
        greedy = mdp.iterate_policy(0.0, self.warm_start.values[nearest])
        # While all rewards are equal, the scale is arbitrary.
        span = max(model.reward_span, abs(greedy.rho) * np.ptp(mdp.duration[:-1])) or 1.0
        bonus, unseen_bonus = self._compute_bonuses(graph, greedy, model.step_count, span)
        optimistic = greedy._replace(q=greedy.q + bonus)
        if self.plans_detours:
            mdp.duration[-1] = graph.sums[D].sum() / graph.sums[N].sum()
            mdp.reward[-1] = greedy.rho * mdp.duration[-1]
            has_untried = (graph.masks & (graph.node_pairs < 0)).any(axis=1)
            max_visits = config.max_visits_per_untried_action * graph.masks.shape[1]
            is_new = np.append(graph.state_visits, 0)[graph.node_row] < max_visits
            guess = self.warm_start.preferences[nearest]
            optimistic = mdp.iterate_policy(bonus, guess, has_untried & is_new)
        unseen_bonus[-1] *= graph.stochastic_fraction  # as for a pair after its first visit
        return TabularPlan(
            graph.pair_ids,
            graph.visits,
            greedy.q,
            optimistic.q,
            unseen_bonus,
            optimistic.rho,
            np.zeros(0),
        )

    def _compute_bonuses(
        self, graph: TransitionGraph, greedy: Solution, step_count: int, span: float
    ) -> tuple[Array, Array]:
        """Return each pair's bonus, and its second term."""
        config = self.config.optimism
        step_count = round(step_count * self.learner_fraction)
        log_steps = math.log(2 + step_count)
        visits = np.maximum(graph.visits, 0.5)
        variance = graph.compute_target_variance(greedy.rho, greedy.node_values)
        variance = (visits * variance + variance.mean()) / (visits + 0.5)
        target = config.target_scale * (step_count / graph.unknown_pair) ** config.target_exponent
        target = max(1.0, min(target, 2 * log_steps) * graph.stochastic_fraction)
        unseen = span * np.minimum(
            (target / visits) ** BONUS_DECAY, config.unseen_scale * target / visits
        )
        unseen[:-1] *= graph.stochastic_fraction
        return config.noise_scale * np.sqrt(variance * log_steps / visits) + unseen, unseen


class BehaviorTable:
    """A plan's preferences, updated by each later transition.

    Otherwise an action would keep its bonus until the next plan, however often it disappointed.
    """

    def __init__(self, problem: Problem, plan: TabularPlan) -> None:
        self._plan = plan
        self.scores = plan.build_table(problem, plan.preferences)
        self.visits, self.bonus = (
            np.nan_to_num(plan.build_table(problem, x)).astype(np.float32)
            for x in (plan.visits, plan.bonus)
        )

    def update_scores(self, batch: Transitions, row: Array, next_row: Array, reward: Array) -> None:
        if len((plan := self._plan).pairs):
            steps = row, batch.action, reward, batch.duration, next_row, batch.flags
            unknown = plan.preferences.item(-1), plan.bonus.item(-1)
            tables = self.scores, self.visits, self.bonus
            _update_scores(*steps, batch.next_allowed, plan.rho, *unknown, *tables)


@jit
def _update_scores(
    row: Array,
    action: Array,
    reward: Array,
    duration: Array,
    next_row: Array,
    flags: Array,
    next_allowed: Array,
    rho: float,
    unknown_value: float,
    unknown_bonus: float,
    scores: Array,
    visits: Array,
    bonus: Array,
) -> None:
    for t in range(len(reward)):
        s, a = row[t, 0], action[t]
        n = visits[s, a] = visits[s, a] + 1
        if n > 1:
            decay = bonus[s, a] * (1 - ((n - 1) / n) ** BONUS_DECAY)
            scores[s, a], bonus[s, a] = scores[s, a] - decay, bonus[s, a] - decay
            continue
        next_value = 0.0 if flags[t] & TERMINATED else -np.inf
        for b in range(0 if flags[t] & TERMINATED else scores.shape[1]):
            if not next_allowed.shape[1] or next_allowed[t, b]:
                score = scores[next_row[t, 0], b]
                next_value = max(next_value, unknown_value if np.isnan(score) else score)
        bonus[s, a] = unknown_bonus / 2**BONUS_DECAY  # the unknown pair counts as half a visit
        scores[s, a] = reward[t] - rho * duration[t] + min(next_value, unknown_value) + bonus[s, a]
