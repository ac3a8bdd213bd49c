"""A plan in use, with all that depends on its kind. It is replaced whole by the next plan."""

import copy
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rhostream_agents.exploration import Exploration
from rhostream_agents.features.basis_functions import Axis, Grid, LinearActionValueFunction
from rhostream_agents.learner import EVERY_ROW, Rows, Values
from rhostream_agents.model_based.config import ModelBasedConfig
from rhostream_agents.model_based.evaluation.neighbors import NeighborCounts
from rhostream_agents.model_based.evaluation.regression import LinearEvaluator
from rhostream_agents.model_based.jobs import ModelPlan
from rhostream_agents.model_based.planning.approximate import LinearPlan
from rhostream_agents.model_based.planning.tabular import BehaviorTable, TabularPlan
from rhostream_agents.model_based.state import BehaviorState, ModelState
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policies.linear import AnyPolicy, LinearPolicy
from rhostream_agents.policy import Policy
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array, State
from rhostream_agents.uncertainty import Support
from rhostream_agents.uniform import create_nan_table, get_uniform_distribution


class PlanContext(NamedTuple):
    problem: Problem
    config: ModelBasedConfig
    exploration: Exploration
    has_fixed_epsilon: bool  # the user's `epsilon` replaces inverse gap weighting


class AdoptedPlan(ABC):
    is_linear = False
    table: BehaviorTable | None = None  # once acting has built it, each transition updates it
    relevant_fields: list[int] | None = None

    def __init__(self, plan: ModelPlan, context: PlanContext) -> None:
        self.plan = plan
        self._context = context
        self._problem = context.problem
        self._schedule = context.config.schedule

    @abstractmethod
    def count_behavior_steps(self, learned: ModelState) -> int:
        """Return the transitions until a new behavior plan is worth its cost."""

    @abstractmethod
    def count_evaluation_steps(self, step_count: int, behavior_plan: ModelPlan) -> int: ...

    @abstractmethod
    def get_policy(self, step_count: int) -> AnyPolicy: ...

    @abstractmethod
    def get_distribution(self, state: State, step_count: int) -> Distribution: ...

    @abstractmethod
    def get_greedy_policy(self) -> AnyPolicy: ...

    @abstractmethod
    def get_values(self, rows: Rows) -> Values: ...

    @abstractmethod
    def get_support(self, states: Array, learned: ModelState) -> Support: ...

    @abstractmethod
    def get_behavior_state(self) -> BehaviorState: ...

    @abstractmethod
    def load_behavior_state(self, stored: BehaviorState) -> None: ...

    def get_state_values(self, state: State) -> Values:
        return self.get_values(self._problem.features.active(state))

    def get_exogenous_fields(self) -> set[int]:
        return set()

    def get_warm_start(self) -> TabularPlan:
        return TabularPlan.create_empty()

    def count_changes(self, learned: ModelState) -> int:
        return learned.counter.counts.change_count

    def is_current(self, step_count: int, steps_until_due: int) -> bool:
        return step_count == self.plan.step_count

    def is_stale(self, step_count: int) -> bool:
        return False

    def is_local(self, learned: ModelState) -> bool:
        return False


class AdoptedTabularPlan(AdoptedPlan):
    def __init__(self, plan: ModelPlan, body: TabularPlan, context: PlanContext) -> None:
        super().__init__(plan, context)
        self._body = body

    def count_behavior_steps(self, learned: ModelState) -> int:
        """Plans are frequent while each step still teaches much, unless they are costly."""
        config, counts = self._schedule, learned.counter.counts
        edge_count = len(counts.counts)
        cost = edge_count // config.edges_per_step if edge_count > config.large_model_edges else 0
        interval = min(counts.regime_steps // config.tabular_divisor, config.max_interval_steps)
        interval = max(interval, config.min_interval_steps, cost)
        return min(self.plan.step_count + interval - counts.step_count, counts.remaining_steps)

    def count_evaluation_steps(self, step_count: int, behavior_plan: ModelPlan) -> int:
        return self.plan.step_count + 1 - step_count

    def _get_table(self) -> BehaviorTable:
        self.table = self.table or BehaviorTable(self._problem, self._body)
        return self.table

    def get_policy(self, step_count: int) -> AnyPolicy:
        table, exploration = self._get_table(), self._context.exploration
        return exploration.build_policy(
            table.scores.copy(), lambda: table.visits.sum(axis=1), step_count
        )

    def get_distribution(self, state: State, step_count: int) -> Distribution:
        table, exploration = self.table or self._get_table(), self._context.exploration
        (row,) = self._problem.features.active(state)
        visits = int(table.visits[row].sum()) if exploration.is_per_state else 0
        return exploration.get_distribution(table.scores[row].tolist(), visits, step_count)

    def get_greedy_policy(self) -> AnyPolicy:
        return Policy(self.get_values(EVERY_ROW).preferences)

    @cached_property
    def _values(self) -> Values:
        body = self._body
        return Values(
            *(body.build_table(self._problem, x) for x in (body.values, body.preferences))
        )

    def get_values(self, rows: Rows) -> Values:
        return Values(self._values.values[rows].copy(), self._values.preferences[rows].copy())

    def get_support(self, states: Array, learned: ModelState) -> Support:
        visits, errors = self._body.look_up(
            self._problem, states, self._body.visits, self._body.errors
        )
        return Support(np.nan_to_num(visits), errors)

    def get_behavior_state(self) -> BehaviorState:
        table = self.table
        return BehaviorState([table.scores, table.visits, table.bonus] if table else None, None)

    def load_behavior_state(self, stored: BehaviorState) -> None:
        if stored.table:
            table = self._get_table()
            table.scores, table.visits, table.bonus = stored.table

    def get_warm_start(self) -> TabularPlan:
        return self._body

    def is_local(self, learned: ModelState) -> bool:
        """Only while most pairs are new does one more visit change their rank."""
        max_steps = self._schedule.local_steps_per_pair * len(self._body.pairs)
        return learned.counter.counts.regime_steps <= max_steps


class AdoptedEmptyPlan(AdoptedTabularPlan):
    """The uniform policy before the first plan on readings. It needs no table over their bins."""

    is_linear = True

    def get_greedy_policy(self) -> LinearPolicy:
        weights = np.full((1, self._problem.actions), np.nan)
        return LinearPolicy(
            LinearActionValueFunction(Grid([Axis(0, np.zeros(1), 0.0)]), weights, 0.0)
        )

    def get_policy(self, step_count: int) -> AnyPolicy:
        return copy.replace(self.get_greedy_policy(), epsilon=1.0)

    def get_distribution(self, state: State, step_count: int) -> Distribution:
        return get_uniform_distribution(self._problem)

    def get_values(self, rows: Rows) -> Values:
        return Values(create_nan_table(self._problem, rows), create_nan_table(self._problem, rows))


class AdoptedLinearPlan(AdoptedPlan):
    is_linear = True

    def __init__(self, plan: ModelPlan, body: LinearPlan, context: PlanContext) -> None:
        super().__init__(plan, context)
        self._body = body
        self.relevant_fields = body.relevant_fields
        self._neighbors: NeighborCounts | None = None
        config, steps = self._schedule, plan.step_count
        delay = min(steps // config.early_refit_divisor, config.max_interval_steps)
        self._check_step = steps + max(delay, config.min_drift_check_steps)
        self._refit_step = steps + max(steps // config.refit_divisor, config.min_interval_steps)

    def count_behavior_steps(self, learned: ModelState) -> int:
        """Test the latest transitions for drift if that is due; drift brings the refit forward."""
        config, steps = self._schedule, learned.step_count
        if self._check_step <= steps < self._refit_step:
            rows = learned.replay_buffer.get_latest(
                min(steps - self.plan.step_count, config.max_drift_check_steps)
            )
            if LinearEvaluator(self._problem, self._body, self._context.config).has_drifted(rows):
                self._refit_step = steps
            interval = max(steps // config.drift_check_divisor, config.min_drift_check_steps)
            self._check_step = steps + min(interval, config.max_drift_check_steps)
        if steps >= self._refit_step:
            return self._refit_step - steps
        return min(self._refit_step, self._check_step) - steps

    def count_evaluation_steps(self, step_count: int, behavior_plan: ModelPlan) -> int:
        steps = self.plan.step_count
        if behavior_plan.fit_step > steps:
            return 0
        return steps + max(steps // self._schedule.early_refit_divisor, 1) - step_count

    @cached_property
    def _policy(self) -> LinearPolicy:
        function, steps = self._body.behavior, self.plan.step_count
        if self._context.has_fixed_epsilon:
            function = copy.replace(function, regret=0.0)
        return LinearPolicy(
            function, self._context.exploration.get_distribution([], steps, steps).epsilon
        )

    def get_policy(self, step_count: int) -> AnyPolicy:
        return copy.copy(self._policy)

    def get_distribution(self, state: State, step_count: int) -> Distribution:
        return self._policy.get_distribution(self._problem, state)

    def get_greedy_policy(self) -> AnyPolicy:
        return LinearPolicy(self._body.greedy_function)

    def get_values(self, rows: Rows) -> Values:
        return self._body.compute_values(self._problem, self._problem.get_bin_centers(rows))

    def get_state_values(self, state: State) -> Values:
        return self._body.compute_state_values(state)

    def get_support(self, states: Array, learned: ModelState) -> Support:
        if self._neighbors is None:
            rows = learned.replay_buffer.get_all().rows
            self._neighbors = NeighborCounts(self._problem, self._body.behavior.basis.fields, rows)
        noise = math.sqrt(self._body.residual_statistics.variance)
        return Support.from_noise(self._neighbors.get_visits(states), noise, is_pooled=True)

    def get_behavior_state(self) -> BehaviorState:
        return BehaviorState(None, (self._check_step, self._refit_step))

    def load_behavior_state(self, stored: BehaviorState) -> None:
        if stored.refit_deadlines:
            self._check_step, self._refit_step = stored.refit_deadlines

    def get_exogenous_fields(self) -> set[int]:
        """Omit integer fields, such as a queue's length, where a weak effect is easily missed."""
        if self.plan.step_count < self._context.config.regression.min_exogenous_steps:
            return set()
        return {n for n in self._body.exogenous_fields if not self._problem.fields[n].is_integer}

    def count_changes(self, learned: ModelState) -> int:
        return len(self.plan.change_steps)

    def is_current(self, step_count: int, steps_until_due: int) -> bool:
        return steps_until_due > 0

    def is_stale(self, step_count: int) -> bool:
        return (
            step_count > self.plan.step_count + self.plan.step_count // self._schedule.refit_divisor
        )


def adopt_plan(plan: ModelPlan, context: PlanContext) -> AdoptedPlan:
    if isinstance(plan.body, LinearPlan):
        return AdoptedLinearPlan(plan, plan.body, context)
    if not (plan.step_count or context.problem.is_discrete):
        return AdoptedEmptyPlan(plan, plan.body, context)
    return AdoptedTabularPlan(plan, plan.body, context)
