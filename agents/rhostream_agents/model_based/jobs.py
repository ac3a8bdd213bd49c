"""Making one plan, on whichever model predicts better. A job runs in any thread."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from rhostream_agents.model_based.config import ModelBasedConfig
from rhostream_agents.model_based.evaluation.gain import PolicyEvaluation
from rhostream_agents.model_based.evaluation.regression import LinearEvaluator
from rhostream_agents.model_based.evaluation.tabular import TabularEvaluator
from rhostream_agents.model_based.model_selection import is_table_better, select_planner
from rhostream_agents.model_based.models.base import DynamicsModel, FactoredModel
from rhostream_agents.model_based.models.regression import fit_regression_model
from rhostream_agents.model_based.models.tabular import TabularModel
from rhostream_agents.model_based.planning.approximate import LinearPlan
from rhostream_agents.model_based.planning.base import Planner
from rhostream_agents.model_based.planning.tabular import TabularPlan
from rhostream_agents.model_based.replay_buffer import IndexedRows
from rhostream_agents.schemas import Schema


class Goal(NamedTuple):
    is_episodic: bool
    formulas: str


class ModelPlan(Schema, dict=True):
    step_count: int = msgspec.field(name="steps")  # that it was made from
    fit_step: int = msgspec.field(name="fitted_at")  # the steps when a regression was last fitted
    goal: Goal
    body: TabularPlan | LinearPlan
    change_steps: list[int] = msgspec.field(
        name="changes"
    )  # the steps at which regressions detected one
    evaluation: PolicyEvaluation | None = msgspec.field(name="assessment")

    @classmethod
    def create_empty(cls) -> ModelPlan:
        return cls(0, 0, Goal(False, ""), TabularPlan.create_empty(), [], None)

    @cached_property
    def model(self) -> DynamicsModel | None:
        """The model that was solved. The job assigns it; it is not stored."""
        return None


@dataclass(frozen=True)
class PlanJob:
    config: ModelBasedConfig
    tabular_model: TabularModel
    sample: IndexedRows | None
    tries_regression: bool
    step_count: int
    goal: Goal
    detect_changes: bool
    latest_fit: ModelPlan  # the plan with the latest fit that this job may reuse
    changes: list[int]

    def create_behavior_plan(
        self, tabular_planner: Planner[TabularModel, TabularPlan]
    ) -> ModelPlan:
        model = self.tabular_model
        return self._try_regression() or self._wrap_plan(tabular_planner.solve(model), model)

    def create_evaluation_plan(self) -> ModelPlan:
        model, sample = self.tabular_model, self.sample
        if plan := self._try_regression():
            assert sample is not None
            assert isinstance(plan.body, LinearPlan)
            linear = LinearEvaluator(model.problem, plan.body, self.config)
            plan.evaluation = linear.evaluate_plan(sample, self.goal.is_episodic)
            return plan
        tabular = TabularEvaluator(model, self.config)
        plan = self._wrap_plan(tabular.plan, model)
        recent = (
            sample.rows[sample.indices > sample.indices[-1] - model.step_count] if sample else None
        )
        plan.evaluation = tabular.evaluate_plan(recent)
        return plan

    def _wrap_plan(self, body: TabularPlan | LinearPlan, model: DynamicsModel | None) -> ModelPlan:
        fitted_at = self.step_count if self.tries_regression else self.latest_fit.fit_step
        plan = ModelPlan(self.step_count, fitted_at, self.goal, body, self.changes, None)
        plan.model = model
        return plan

    def _try_regression(self) -> ModelPlan | None:
        """Return a plan on a regression model, or None if the counts are to be used."""
        if not self.tries_regression or (sample := self.sample) is None:
            return None
        config, latest, problem = self.config, self.latest_fit, self.tabular_model.problem
        reuse_limit = min(
            config.schedule.max_reuse_growth * latest.fit_step,
            latest.fit_step + config.schedule.max_reuse_steps,
        )
        if (
            isinstance(latest.body, LinearPlan)
            and latest.goal == self.goal
            and self.step_count <= reuse_limit
        ):
            plan = self._wrap_plan(latest.body, latest.model)
            plan.fit_step = latest.fit_step
            return plan
        model = fit_regression_model(problem, sample.rows, self.detect_changes, config.regression)
        if is_table_better(model, config.selection):
            return None
        last_index = int(sample.indices[-1])
        planner: Planner[FactoredModel, LinearPlan] = select_planner(
            model, config.planning, last_index + 1, self.tabular_model.horizon
        )
        body = planner.solve(model)
        body = copy.replace(
            body,
            residual_statistics=LinearEvaluator(problem, body, config).calibrate_drift(
                model.transitions
            ),
            relevant_fields=[field.column for field in model.fields if model.has_reward_signal],
            exogenous_fields=[field.column for field in model.fields if not field.is_controlled],
            change_step=int(sample.indices[model.change_row]),
        )
        plan = self._wrap_plan(body, model)
        if body.change_step > max(self.changes, default=0):  # a later fit may shift the same change
            plan.change_steps = [*self.changes, last_index]
        return plan
