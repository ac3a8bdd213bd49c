"""Fitting the bins of fields that have no declared range, and retraining the learner on them."""

from rhostream_agents.archive import Archive, ArchivedLearner
from rhostream_agents.features.discretization import FIT_SCHEDULE, fit_ranges
from rhostream_agents.features.range_monitor import RangeMonitor
from rhostream_agents.learner import IterativeLearner, PlanningLearner
from rhostream_agents.problem import Ranges
from rhostream_agents.reward_statistics import RewardStatistics
from rhostream_agents.safety.loss_budget import LossBudgetGuard
from rhostream_agents.safety.outlier_filter import WARM_UP_TRANSITIONS, OutlierFilter
from rhostream_agents.schemas import deep_copy, validate_schema
from rhostream_agents.stages import StageOptions, apply_stages
from rhostream_agents.transitions import UNREWARDED, Transitions, append_batch
lazy from rhostream_agents.agent import Agent


class RangeFitter:
    """Fits the ranges at each count in FIT_SCHEDULE, and when `monitor` detects a mismatch."""

    def __init__(self) -> None:
        self._sample: list[Transitions] | None = []  # None after the last initial fit
        self._sample_size = 0
        self.monitor: RangeMonitor | None = None
        self.archive = Archive([])

    @property
    def is_sampling(self) -> bool:
        return self._sample is not None

    @property
    def is_past_warm_up(self) -> bool:
        return self._sample is None or self._sample_size >= WARM_UP_TRANSITIONS

    @property
    def steps_until_fit(self) -> int:
        """Defined only while `is_sampling`."""
        next_fit_size = next(size for size in FIT_SCHEDULE if size > self._sample_size)
        return next_fit_size - self._sample_size

    def get_sample(self, field_count: int) -> Transitions | None:
        if self._sample is None:
            return None
        return Transitions.from_batches(self._sample or [Transitions.create_empty(field_count)])

    def load_sample(self, agent: Agent, sample: Transitions | None) -> None:
        self._sample = None if sample is None else [sample] * bool(sample)
        self._sample_size = len(sample or ())
        self._reset_monitor(agent)

    def add_to_sample(self, agent: Agent, transitions: Transitions) -> None:
        """Add `transitions`, which have been learned and end at the next fit or before it."""
        assert self._sample is not None
        is_fit_due = len(transitions) == self.steps_until_fit
        append_batch(self._sample, transitions)
        self._sample_size += len(transitions)
        if is_fit_due:
            self._fit_to_sample(agent, Transitions.from_batches(self._sample))

    def _fit_to_sample(self, agent: Agent, sample: Transitions) -> None:
        """Retrain on `sample` with bins fitted to it, or without an outlier in its warm-up."""
        ranges = fit_ranges(agent.problem.fields, sample.state)
        outliers = None
        if agent.config.filters_outliers:
            warm_up = sample[:WARM_UP_TRANSITIONS]
            rewarded = warm_up[warm_up.flags & UNREWARDED == 0]
            outliers = OutlierFilter.from_warm_up(rewarded, agent.config.outlier_thresholds)
        self._sample = [sample] if ranges and len(sample) < FIT_SCHEDULE[-1] else None
        if not (ranges or outliers):
            return
        previous_learner = agent.learner
        previous_plans = agent.plans
        self._retrain_learner(agent, ranges, sample, outliers)
        self._reset_monitor(agent)
        if isinstance(previous_learner, PlanningLearner) and len(sample) > WARM_UP_TRANSITIONS:
            for plan_type, plan in previous_plans.items():
                if previous_learner.is_bin_independent(plan):
                    agent.planning.adopt_plan(agent.learner, plan_type, plan)

    def _retrain_learner(
        self, agent: Agent, ranges: Ranges, sample: Transitions, outliers: OutlierFilter | None
    ) -> None:
        """Train a new learner on `sample`, which the statistics and the guard already include."""
        statistics = agent.statistics
        guard = agent.guard
        agent.statistics = RewardStatistics.create_empty(agent.problem.actions)
        agent.guard = LossBudgetGuard.create_empty(len(agent.problem.fields))
        self.monitor = None
        agent.reset_learner(agent.problem.replace_ranges(ranges))
        agent.outliers = outliers or agent.outliers
        apply_stages(agent, sample, StageOptions(is_retraining=True))
        agent.statistics = statistics
        agent.guard = guard

    def _reset_monitor(self, agent: Agent) -> None:
        """Create a monitor after the last fit, unless the learner plans on raw readings."""
        if (
            self._sample is None
            and agent.problem.ranges
            and not isinstance(agent.learner, PlanningLearner)
        ):
            self.monitor = RangeMonitor.create_empty(len(agent.problem.fields))

    def refit_if_due(self, agent: Agent) -> None:
        """At a check: switch to bins that match the readings, and archive the current learner."""
        if (monitor := self.monitor) is None:
            return
        problem = agent.problem
        # With archived learners, skip no window, so that a return to their ranges is detected.
        readings = monitor.close_window(problem.fields, may_skip=not self.archive.entries)
        if agent.has_diverged or not readings:
            return
        ranges = monitor.propose_ranges(problem.fields)
        if not (ranges or monitor.has_left_range):
            return
        archived = self.archive.pop_entry(readings, ranges)
        if not (ranges or archived):
            return
        learner = agent.learner
        missing_rewards = agent.missing_rewards
        outliers = agent.outliers
        broken_streams = agent.broken_streams
        state = (
            learner.create_checkpoint()
            if isinstance(learner, IterativeLearner)
            else deep_copy(learner.state())
        )
        self.archive.add_entry(ArchivedLearner(problem.ranges, state, missing_rewards), problem)
        if archived:
            _restore_learner(agent, archived)
        else:
            sample = monitor.join_buffer()
            assert sample is not None
            self._retrain_learner(agent, ranges, sample, deep_copy(outliers))
        agent.outliers = outliers
        agent.broken_streams = broken_streams
        agent.missing_rewards.total_missing = missing_rewards.total_missing
        self._reset_monitor(agent)


def _restore_learner(agent: Agent, archived: ArchivedLearner) -> None:
    agent.reset_learner(agent.problem.replace_ranges(archived.ranges))
    agent.learner.load(validate_schema(archived.learner, agent.learner.State))
    agent.missing_rewards = archived.unrewarded
    if isinstance(agent.learner, IterativeLearner):
        agent.divergence.checkpoint = agent.learner.create_checkpoint()
