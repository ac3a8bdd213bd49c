"""An agent: a learner, with the statistics of its rewards and the checks on what it learns."""

from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import msgspec

from rhostream_agents.archive import Archive
from rhostream_agents.array_specs import validate_arrays
from rhostream_agents.convergence import ConvergenceMonitor
from rhostream_agents.features.range_monitor import RangeMonitor
from rhostream_agents.learner import Learner, PlanningLearner, PlanType
from rhostream_agents.notices import Notice
from rhostream_agents.plan_manager import PlanManager
from rhostream_agents.problem import Problem, Ranges
from rhostream_agents.range_fitter import RangeFitter
from rhostream_agents.reward_statistics import RewardStatistics
from rhostream_agents.safety.action_selection import Mode
from rhostream_agents.safety.divergence import DivergenceDetector
from rhostream_agents.safety.loss_budget import LossBudgetGuard, LossLimit
from rhostream_agents.safety.missing_rewards import MissingRewardTracker
from rhostream_agents.safety.outlier_filter import OutlierFilter, get_outlier_thresholds
from rhostream_agents.schemas import Schema, deep_copy, validate_schema
from rhostream_agents.settings import Settings
from rhostream_agents.stages import StageOptions, apply_stages, get_steps_until_check
from rhostream_agents.transitions import Array, Transitions


@dataclass(frozen=True)
class AgentConfig:
    """The part of an agent's settings that determines how it learns and acts."""

    learner_class: type[Learner]
    problem: Problem
    settings: Settings  # the learner's
    mode: Mode | None
    loss_limit: LossLimit
    seed: int | None
    filters_outliers: bool = True

    @cached_property
    def outlier_thresholds(self) -> Array:
        return get_outlier_thresholds(self.problem)


class StoredAgent(Schema, omit_defaults=True):
    learner: Any  # the learner's `State`
    plans: dict[PlanType, Any]  # each is the learner's `Plan`
    ranges: Ranges
    sample: Transitions | None  # the first transitions, while they may be learned again
    divergence: DivergenceDetector = msgspec.field(name="watchdog")
    convergence: ConvergenceMonitor = msgspec.field(name="settling")
    missing_rewards: MissingRewardTracker = msgspec.field(name="unrewarded")
    outliers: OutlierFilter
    broken_streams: list[int] = msgspec.field(name="broken")
    statistics: RewardStatistics = msgspec.field(name="tally")
    guard: LossBudgetGuard
    range_monitor: RangeMonitor | None = None
    archive: Archive | None = None
    local_state: Any = None  # only in a file that an in-process agent saved


class Agent:
    """An agent's learned state, which `stages.py` updates and `policy_view.py` reads."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.is_frozen = config.mode is Mode.FROZEN
        self.statistics = RewardStatistics.create_empty(config.problem.actions)
        self.guard = LossBudgetGuard.create_empty(len(config.problem.fields))
        self.range_fitter = RangeFitter()
        self.planning = PlanManager(self)
        self.rng = Random(config.seed)  # for acting only, which never changes what is learned
        self.revision = 0  # incremented whenever the policy or rho may have changed
        self.local_state: Any = None  # set by `load_state`, and omitted by `get_state`
        self.reset_learner(config.problem)

    def reset_learner(self, problem: Problem) -> None:
        """Start a new learner for `problem`. The reward statistics and the guard are retained."""
        self.problem = problem
        self.learner = self.config.learner_class(problem, self.config.settings)
        self.plans: dict[PlanType, Any] = {}
        self.divergence = DivergenceDetector(None, False)
        self.convergence = ConvergenceMonitor([], 0)
        self.missing_rewards = MissingRewardTracker.create_empty(problem)
        self.outliers = OutlierFilter.create_empty(problem)
        self.broken_streams: set[int] = set()  # whose next transition is to be flagged FIRST

    @property
    def has_diverged(self) -> bool:
        """Whether learning has stopped, with the learner restored to its last checkpoint."""
        return self.divergence.has_diverged

    def apply_transitions(
        self, transitions: Transitions, is_frozen: bool, is_learned: bool = False
    ) -> None:
        """Pass `transitions` through all stages; `StageOptions` describes the flags."""
        self.revision += 1
        apply_stages(self, transitions, StageOptions(is_frozen=is_frozen, is_learned=is_learned))

    def apply_notice(self, notice: Notice) -> None:
        for stream in notice.ended_streams:
            self.guard.experiment.accumulator.reset_stream(stream)
        self.guard.charge_missing_rewards(notice.forfeited_count, self.config.loss_limit)
        if notice.covariates is not None:
            self.guard.experiment.pending_covariate_fields = notice.covariates

    def break_stream(self, stream: int) -> None:
        self.broken_streams.add(stream)

    def restore_checkpoint(self) -> None:
        """Stop a learner that has diverged, and restore its last checkpoint."""
        self.divergence.has_diverged = True
        self.learner = self.config.learner_class(self.problem, self.config.settings)
        if self.divergence.checkpoint is not None:
            self.learner.load(deep_copy(self.divergence.checkpoint))

    def get_steps_until_review(self) -> float:
        """Return after how many transitions a check or a refit may change the whole policy."""
        step_count = get_steps_until_check(self)
        fitter = self.range_fitter
        return min(step_count, fitter.steps_until_fit) if fitter.is_sampling else step_count

    def get_state(self) -> StoredAgent:
        """Return the agent in its stored form, which shares its arrays."""
        fitter = self.range_fitter
        if fitter.monitor:
            fitter.monitor.join_buffer()
        return StoredAgent(
            learner=self.learner.state(),
            plans=dict(self.plans),
            ranges=self.problem.ranges,
            sample=fitter.get_sample(len(self.problem.fields)),
            divergence=self.divergence,
            convergence=self.convergence,
            missing_rewards=self.missing_rewards,
            outliers=self.outliers,
            broken_streams=sorted(self.broken_streams),
            statistics=self.statistics,
            guard=self.guard,
            range_monitor=fitter.monitor,
            archive=fitter.archive if fitter.archive.entries else None,
        )

    def load_state(self, stored: StoredAgent) -> None:
        """Load `stored` without copying its arrays. Raise ValidationError on a mismatch."""
        if stored.ranges:
            self.reset_learner(self.config.problem.replace_ranges(stored.ranges))
        learner = self.learner
        stored.learner = validate_schema(stored.learner, learner.State)
        if stored.divergence.checkpoint is not None:
            stored.divergence.checkpoint = validate_schema(
                stored.divergence.checkpoint, learner.State
            )
        for entry in stored.archive.entries if stored.archive else []:
            entry.learner = validate_schema(entry.learner, learner.State)
        if isinstance(learner, PlanningLearner):
            stored.plans = {
                key: validate_schema(plan, learner.Plan) for key, plan in stored.plans.items()
            }
        validate_arrays(stored, self.problem.dimensions)
        learner.load(stored.learner)
        for plan_type, plan in stored.plans.items():
            self.planning.adopt_plan(learner, plan_type, plan)
        self.divergence = stored.divergence
        self.convergence = stored.convergence
        self.missing_rewards = stored.missing_rewards
        self.outliers = stored.outliers
        self.broken_streams = set(stored.broken_streams)
        self.statistics = stored.statistics
        self.guard = stored.guard
        self.local_state = stored.local_state
        fitter = self.range_fitter
        fitter.load_sample(self, stored.sample)
        fitter.monitor = stored.range_monitor or fitter.monitor
        fitter.archive = stored.archive or Archive([])
