"""The model-based learner. Learning only counts and buffers transitions; jobs fit and plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from rhostream_agents.array_specs import validate_arrays
from rhostream_agents.exploration import Exploration
from rhostream_agents.learner import EVERY_ROW, Estimate, PlanningLearner, PlanType, Rows, Values
from rhostream_agents.model_based.adopted_plans import AdoptedPlan, PlanContext, adopt_plan
from rhostream_agents.model_based.config import DEFAULT_CONFIG, ModelBasedConfig
from rhostream_agents.model_based.jobs import Goal, ModelPlan, PlanJob
from rhostream_agents.model_based.models.base import DynamicsModel
from rhostream_agents.model_based.planning.tabular import PolicyIterationPlanner, TabularPlan
from rhostream_agents.model_based.state import BehaviorState, ModelState, Objective
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policies.linear import AnyPolicy
from rhostream_agents.problem import Problem
from rhostream_agents.schedules import Rate, build_schedule
from rhostream_agents.schemas import validate_schema
from rhostream_agents.settings import Flag, SettingError, Settings
from rhostream_agents.transitions import BY_BASELINE, EPISODE_END, TERMINATED, Array, Transitions
from rhostream_agents.uncertainty import Support


class ModelSettings(Settings, frozen=True):
    epsilon: Rate = None
    detect_changes: Flag = True
    objective: Annotated[Objective, msgspec.Meta(description='"rate" or "episode"')] | None = None


class ModelBased(PlanningLearner):
    Settings = ModelSettings
    State = ModelState
    Plan = ModelPlan
    config = DEFAULT_CONFIG  # benchmarks replace it on the class, since an agent passes none

    def __init__(
        self, problem: Problem, settings: ModelSettings, config: ModelBasedConfig | None = None
    ) -> None:
        super().__init__(problem, settings)
        if problem.is_tiled:
            raise SettingError("algorithm: model-based takes raw readings; use bins, not tiles")
        self.config = config = config or self.config
        self._settings = settings
        self._state = ModelState.from_problem(problem, config)
        rate = build_schedule(
            "epsilon", config.optimism.epsilon if settings.epsilon is None else settings.epsilon
        )
        exploration = Exploration(rate, is_per_state=rate.power > 0, untried_first=True)
        self._context = PlanContext(problem, config, exploration, settings.epsilon is not None)
        self._behavior = adopt_plan(ModelPlan.create_empty(), self._context)
        self._evaluation = adopt_plan(ModelPlan.create_empty(), self._context)

    def learn(self, transitions: Transitions) -> None:
        problem, state = self.problem, self._state
        row, next_row = problem.encode_transitions(transitions)
        counted = transitions
        if problem.formulas.allow and not problem.is_discrete:  # a tabular plan knows only the bins
            masks = problem.formulas.restrict_masks(
                transitions.next_state, transitions.next_allowed
            )
            counted = replace(transitions, next_allowed=masks)
        block = state.counter.encode_block(counted, row, next_row)
        state.counter.counts.add_steps(block, self._settings.detect_changes, self.config.drift)
        state.buffer_rows(transitions, problem, self.config.replay_buffer.pinned_fraction)
        if baseline_rows := transitions.find_flagged_rows(BY_BASELINE):
            state.baseline_step_count += len(baseline_rows)
            state.last_baseline_step = (
                state.replay_buffer.total_count - len(transitions) + baseline_rows[-1]
            )
        was_episodic = self._is_episodic
        if transitions.has_flag(EPISODE_END):
            state.episode_count += len(transitions.find_flagged_rows(EPISODE_END))
            if state.objective is None and transitions.has_flag(TERMINATED):
                state.objective = Objective.EPISODE
        if (table := self._behavior.table) and self.config.optimism.updates_between_plans:
            reward = block.reward
            if self._is_episodic:
                first = 0 if was_episodic else transitions.find_flagged_rows(TERMINATED)[0]
                reward = np.append(reward[:first], transitions.reward[first:])
                duration = self._compute_episode_time(transitions)
                duration[:first] = transitions.duration[:first]
                transitions = replace(transitions, duration=duration)
            table.update_scores(transitions, row, next_row, reward)

    def _compute_episode_time(self, batch: Transitions) -> Array:
        """Return durations in episodes, by each row's horizon, so that batching has no effect."""
        ends = np.cumsum(batch.flags & EPISODE_END != 0)
        steps = (
            np.arange(
                self._state.replay_buffer.total_count - len(batch),
                self._state.replay_buffer.total_count,
            )
            + 1
        )
        lengths = steps / np.maximum(self._state.episode_count - ends[-1] + ends, 1)
        return np.where(
            batch.flags & TERMINATED, 1, 1 / np.maximum(self.config.min_horizon_steps, lengths)
        )

    @property
    def _is_episodic(self) -> bool:
        return (self._settings.objective or self._state.objective) == Objective.EPISODE

    def _get_adopted(self, purpose: PlanType) -> AdoptedPlan:
        return self._behavior if purpose == PlanType.BEHAVIOR else self._evaluation

    def get_model(self, purpose: PlanType) -> DynamicsModel | None:
        """Return the model of the latest plan for `purpose`; None until a plan is made in memory.

        Whatever selects actions must use the behavior plan's, since reads trigger the other.
        """
        return self._get_adopted(purpose).plan.model

    def get_steps_until_due(self, plan_type: PlanType) -> int:
        if plan_type == PlanType.BEHAVIOR:
            return self._behavior.count_behavior_steps(self._state)
        return self._evaluation.count_evaluation_steps(self._state.step_count, self._behavior.plan)

    def create_job(self, plan_type: PlanType) -> Callable[[], ModelPlan] | None:
        """Capture the counts and the buffer now; they are never changed in place."""
        state, config, previous = self._state, self.config, self._get_adopted(plan_type)
        goal = Goal(self._is_episodic, self.problem.formulas.source_text)
        is_current = previous.is_current(state.step_count, self.get_steps_until_due(plan_type))
        if not state.step_count or (is_current and previous.plan.goal == goal):
            return None
        # Reads trigger evaluation plans, so a behavior plan must not build on them.
        is_evaluation = plan_type == PlanType.EVALUATION
        reusable = [self._behavior.plan, *[self._evaluation.plan] * is_evaluation]
        latest_fit = max(reusable, key=lambda plan: plan.fit_step)
        tries_regression = self._is_regression_due(latest_fit)
        needs_sample = state.replay_buffer.total_count and (tries_regression or is_evaluation)
        horizon = max(
            config.min_horizon_steps, state.replay_buffer.total_count / max(state.episode_count, 1)
        )
        job = PlanJob(
            config=config,
            tabular_model=state.counter.build_model(
                self.problem, horizon if goal.is_episodic else None, config
            ),
            sample=state.replay_buffer.get_all() if needs_sample else None,
            tries_regression=tries_regression,
            step_count=state.step_count,
            goal=goal,
            detect_changes=self._settings.detect_changes,
            latest_fit=latest_fit,
            changes=max((plan.change_steps for plan in reusable), key=len),
        )
        if is_evaluation:
            return job.create_evaluation_plan
        timeout = config.optimism.baseline_timeout_steps
        planner = PolicyIterationPlanner(
            config,
            previous.get_warm_start() if previous.plan.goal == goal else TabularPlan.create_empty(),
            learner_fraction=1 - state.baseline_step_count / state.step_count,
            plans_detours=state.last_baseline_step is None
            or state.replay_buffer.total_count > state.last_baseline_step + timeout,
        )
        return partial(job.create_behavior_plan, planner)

    def _is_regression_due(self, latest_fit: ModelPlan) -> bool:
        config, step_count = self.config.selection, self._state.step_count
        # Counts from a release that kept no transitions are used until as many have been kept.
        inherited_count = min(
            step_count - self._state.replay_buffer.total_count, config.max_inherited_steps
        )
        if (
            not self.problem.can_generalize
            or self._state.replay_buffer.total_count < inherited_count
        ):
            return False
        retry_step = max(config.retry_growth * latest_fit.fit_step, config.min_fit_steps)
        return self.is_bin_independent(latest_fit) or step_count >= retry_step

    def adopt_plan(self, plan_type: PlanType, plan: ModelPlan) -> None:
        if plan_type == PlanType.BEHAVIOR:
            self._behavior = adopt_plan(plan, self._context)
        else:
            self._evaluation = adopt_plan(plan, self._context)

    def get_acting_state(self) -> BehaviorState:
        return self._behavior.get_behavior_state()

    def load_acting_state(self, data: Any) -> None:
        stored = validate_schema(data, BehaviorState)
        validate_arrays(stored, self.problem.dimensions)
        self._behavior.load_behavior_state(stored)

    def is_bin_independent(self, plan: ModelPlan) -> bool:
        return adopt_plan(plan, self._context).is_linear

    def get_exogenous_fields(self, plan: ModelPlan) -> set[int]:
        return adopt_plan(plan, self._context).get_exogenous_fields()

    def has_linear_policy(self, plan_type: PlanType) -> bool:
        return self._get_adopted(plan_type).is_linear

    def has_local_updates(self) -> bool:
        return self._behavior.is_local(self._state)

    def policy(self) -> AnyPolicy:
        return self._behavior.get_policy(self._state.step_count)

    def get_distribution(self, state: tuple[float, ...]) -> Distribution:
        return self._behavior.get_distribution(state, self._state.step_count)

    def values(self, rows: Rows = EVERY_ROW) -> Values:
        return self._evaluation.get_values(rows)

    def get_state_values(self, state: tuple[float, ...]) -> Values:
        return self._evaluation.get_state_values(state)

    def support(self, states: Array) -> Support:
        return self._evaluation.get_support(states, self._state)

    def get_relevant_fields(self) -> list[int] | None:
        return self._evaluation.relevant_fields

    def get_greedy_policy(self) -> AnyPolicy:
        return self._evaluation.get_greedy_policy()

    def estimate(self) -> Estimate:
        plan, step_count = self._evaluation.plan, self._state.step_count
        changes = self._evaluation.count_changes(self._state)
        if (evaluation := plan.evaluation) is None:
            caveat = "its first plan is being made" if step_count else None
            return Estimate(True, settled=False, caveat=caveat, split=False, changes=changes)
        return Estimate(
            learns_rho=True,
            rho=evaluation.rho,
            rho_iterate=evaluation.in_sample_rho,
            interval=evaluation.interval,
            settled=evaluation.is_converged,
            caveat=evaluation.caveat,
            headroom=evaluation.headroom,
            as_of=plan.step_count if self._evaluation.is_stale(step_count) else None,
            per_episode=plan.goal.is_episodic,
            split=evaluation.is_split,
            changes=changes,
            td_error=evaluation.td_error,
            coverage=lambda: evaluation.coverage,
        )

    def get_recent_rows(self, count: int) -> Transitions | None:
        return (
            self._state.replay_buffer.get_latest(count)
            if self._state.replay_buffer.total_count
            else None
        )

    def state(self) -> ModelState:
        # Once joined, the parts no longer show the batch boundaries.
        self._state.counter.counts.join_pending()
        self._state.replay_buffer.compact_parts()
        return self._state

    def load(self, state: ModelState) -> None:
        self._state = state
