"""The interface of a learner, and its extensions for iterative and for planning learners."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rhostream_agents import settings
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policies.linear import AnyPolicy
from rhostream_agents.policy import Policy
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, Transition, Transitions
from rhostream_agents.uncertainty import Support

type Rows = slice | list[int] | Array
type RowLearner = Callable[[Sequence[Transition]], None]
EVERY_ROW = slice(None)
MAX_READ_AHEAD_ROWS = 64  # per call; `learn` is faster for larger batches
DIVERGENCE_MESSAGE = (
    "the learner diverged and was stopped, with its last sound policy; "
    "lower its step sizes to let it go on"
)


class Values(NamedTuple):
    """Rows x actions, with NaN where nothing is known."""

    values: Array
    preferences: Array  # the action to recommend has the highest, and is never one with NaN


@dataclass(frozen=True)
class Estimate:
    """A learner's estimates for its task. An unavailable value is None."""

    learns_rho: bool = False
    rho: float | None = None
    rho_iterate: float | None = None
    interval: tuple[float, float] | None = None  # 95%, for the greedy policy's gain
    settled: bool | None = None  # if None, `ConvergenceMonitor` decides
    caveat: str | None = None  # why rho cannot be settled
    headroom: float | None = None  # the greedy policy's predicted gain over the observed reward
    as_of: int | None = None  # the transition count at the estimate, if the estimate is stale
    per_episode: bool = False  # if False, rho is per unit of time
    split: bool | None = None  # some well-visited states cannot reach those that rho describes
    changes: int | None = None  # the number of detected changes in the environment
    td_error: float = 0.0  # the recent mean absolute TD error
    # Returns the fraction of the visited states' actions with MIN_VISITS. May scan a whole table.
    coverage: Callable[[], float | None] = lambda: None


class Learner(ABC):
    """A learning algorithm, whose result must depend on the transition order but not on batching.

    `rhostream_agents.checks.check_learner` tests a subclass against this contract.
    """

    Settings: ClassVar[type[settings.Settings]] = settings.Settings  # the algorithm's settings
    State: ClassVar[type[Schema]] = Schema  # the data that persists across restarts

    def __init__(self, problem: Problem, settings: Any) -> None:
        self.problem = problem

    @abstractmethod
    def learn(self, transitions: Transitions) -> None:
        """Learn the next `transitions`, without changing them."""

    def create_row_learner(self, stream_count: int, row_count: int) -> RowLearner:
        """Return a function that learns up to MAX_READ_AHEAD_ROWS transitions as `learn` would.

        The function receives at most `row_count` transitions in total, and is discarded before any
        other change to the learner. Override this where a small batch is slow.
        """
        return lambda rows: self.learn(Transitions.from_rows(rows, self.problem.actions))

    @abstractmethod
    def policy(self) -> AnyPolicy:
        """Return the policy to act on. Later learning must not change the result."""

    @abstractmethod
    def values(self, rows: Rows = EVERY_ROW) -> Values:
        """Return the values for `rows` of the features. Later learning must not change them."""

    @abstractmethod
    def state(self) -> Any:
        """Return a `State`. It may share the learner's arrays, since it is stored at once."""

    @abstractmethod
    def load(self, state: Any) -> None:
        """Load a `State`, and take ownership of its arrays. The settings may have changed."""

    def estimate(self) -> Estimate:
        return Estimate()

    def get_distribution(self, state: tuple[float, ...]) -> Distribution:
        """Return the policy in `state`. Override this where `policy` is costly."""
        return self.policy().get_distribution(self.problem, state)

    def get_state_values(self, state: tuple[float, ...]) -> Values:
        """Return a row for each feature that `state` activates. Override it to use raw values."""
        return self.values(self.problem.features.active(state))

    def support(self, states: Array) -> Support:
        """Return the visits and standard errors behind the values of `states`, for `explain`."""
        unknown = np.full((len(states), self.problem.actions), np.nan)
        return Support(unknown, unknown)

    def get_relevant_fields(self) -> list[int] | None:
        """Return the indices of the fields that the values depend on; None if that is unknown."""
        return None

    def get_greedy_policy(self) -> AnyPolicy:
        """Return the policy that takes the recommended action, without exploring."""
        return Policy(self.values().preferences)

    def has_linear_policy(self, plan_type: PlanType) -> bool:
        """Return whether `policy`, or for EVALUATION `get_greedy_policy`, is a `LinearPolicy`."""
        return False

    def has_local_updates(self) -> bool:
        """Return whether, between reviews, a transition changes the policy only in its own state.

        Then an agent in process can act elsewhere without having learned it yet.
        """
        return False


class DivergenceError(ArithmeticError):
    """A learner's values have diverged."""


class IterativeLearner(Learner):
    """A learner that updates its values per step, and whose `learn` may raise DivergenceError."""

    initial_value: float | None = None

    @abstractmethod
    def review_values(self, is_thorough: bool) -> None:
        """Run maintenance every 1,000 transitions. Scan the whole table only if `is_thorough`."""

    @abstractmethod
    def create_checkpoint(self) -> Any:
        """Return a `State` to restore later. It shares no array, and has no data of streams."""


class PlanType(Enum):
    BEHAVIOR = "acting"
    EVALUATION = "assessing"


class PlanningLearner(Learner):
    """A learner whose policy, values and estimate come from plans that the caller computes.

    Plans are derived from its state, and never feed back into it. A behavior plan must not depend
    on evaluation plans, which are computed whenever a client reads the estimate.
    """

    Plan: ClassVar[type[Schema]]

    @abstractmethod
    def get_steps_until_due(self, plan_type: PlanType) -> int:
        """Return the number of transitions until a new plan is due."""

    @abstractmethod
    def create_job(self, plan_type: PlanType) -> Callable[[], Any] | None:
        """Return a function that makes a `Plan` in any thread; None if the plan is current."""

    @abstractmethod
    def adopt_plan(self, plan_type: PlanType, plan: Any) -> None:
        """Use `plan` for later queries of the policy, values and estimate."""

    def get_acting_state(self) -> Any:
        """Return the storable data that acting has gathered since the last behavior plan."""
        return None

    def load_acting_state(self, data: Any) -> None:
        """Load the result of `get_acting_state`, decoded as built-in types, after `adopt_plan`."""

    def is_bin_independent(self, plan: Any) -> bool:
        """Return whether `plan` remains valid when the fields are divided into other bins."""
        return False

    def get_exogenous_fields(self, plan: Any) -> set[int]:
        """Return the fields that `plan` found to be independent of the actions, for the guard."""
        return set()

    def get_recent_rows(self, count: int) -> Transitions | None:
        """Return the last `count` transitions, or None if the learner stores none."""
        return None
