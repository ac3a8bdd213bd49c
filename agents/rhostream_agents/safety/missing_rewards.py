"""Demotion of actions whose rewards go missing.

A learner sees only rewarded steps, so an action that often hangs or crashes its caller is valued
by its successful steps only: survivorship bias. No reward is imputed, so values remain those of
the real rewards. Instead an action's score is lowered by the excess of its missing rate over the
other actions', as if it had done worse than any of them in those steps.
"""

import math
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.learner import EVERY_ROW, Learner, Rows
from rhostream_agents.policies.demotion import Demotion, demote_scores
from rhostream_agents.policies.distributions import get_greedy_actions
from rhostream_agents.problem import Problem
from rhostream_agents.reward_statistics import RewardStatistics
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import LATE, Array, Transitions

MAX_ATTEMPTS = 200  # a state-action pair's counts are scaled down to this when a reward is missing
PRIOR_ATTEMPTS = 10  # shrinks a pair's missing rate toward its action's, and that toward the mean
MARGIN_TEMPERATURES = 4  # so that a softmax almost never selects a fully demoted action
MIN_EXCESS_RATE = 0.05  # a smaller excess is a near tie
MIN_OVERRIDDEN_FRACTION = 0.02  # an override in a smaller fraction of the steps is ignored
ALL_STATES = -1  # the index of the row with each action's totals over all states


class MissingRewardTracker(Schema, dict=True):
    """Counts of missing rewards, which are allocated only when the first reward goes missing."""

    total_missing: int = msgspec.field(name="count")
    # Both have a row for each feature row, and one for ALL_STATES.
    missing_counts: Annotated[
        Array, ArraySpec(np.float32, "rows + 1", "actions", may_be_empty=True)
    ] = msgspec.field(name="missed")
    attempt_counts: Annotated[
        Array, ArraySpec(np.float32, "rows + 1", "actions", may_be_empty=True)
    ] = msgspec.field(name="tries")
    min_reward: float = msgspec.field(name="lowest")
    max_reward: float = msgspec.field(name="highest")
    tiling_count: int = msgspec.field(name="tilings")

    @classmethod
    def create_empty(cls, problem: Problem) -> MissingRewardTracker:
        empty = np.zeros((0, problem.actions), np.float32)
        return cls(
            total_missing=0,
            missing_counts=empty,
            attempt_counts=empty,
            min_reward=math.inf,
            max_reward=-math.inf,
            tiling_count=problem.features.active_count,
        )

    @property
    def is_active(self) -> bool:
        return len(self.attempt_counts) > 0

    def add_missing_reward(
        self, problem: Problem, state: Array, action: int, statistics: RewardStatistics
    ) -> None:
        """Count a missing reward. The first call initializes the totals from `statistics`."""
        if not self.is_active:
            shape = problem.features.row_count + 1, problem.actions
            self.missing_counts = np.zeros(shape, np.float32)
            self.attempt_counts = np.zeros(shape, np.float32)
            self.attempt_counts[ALL_STATES] = statistics.action_counts
            if statistics.transition_count:
                mean_reward = statistics.total_reward / statistics.transition_count
                self.min_reward = self.max_reward = mean_reward
        cells = _encode_rows(problem, state[None])[0], action
        if not self.missing_counts[cells].all():
            vars(self).pop("_candidate_rows", None)
        decay = MAX_ATTEMPTS / np.maximum(self.attempt_counts[cells], MAX_ATTEMPTS)
        for counts in (self.missing_counts, self.attempt_counts):
            counts[cells] = counts[cells] * decay + 1
        self.total_missing += 1

    def add_rewarded_rows(self, problem: Problem, transitions: Transitions) -> None:
        if not self.is_active:
            return
        is_on_time = (transitions.flags[:, None] & LATE == 0).astype(np.float32)
        cells = _encode_rows(problem, transitions.state), transitions.action[:, None]
        np.add.at(self.attempt_counts, cells, is_on_time)
        for row in transitions.find_flagged_rows(LATE):
            self.retract_missing_reward(problem, transitions.state[row], transitions.action[row])
        rewards = transitions.reward.tolist()
        self.min_reward = min(self.min_reward, *rewards)
        self.max_reward = max(self.max_reward, *rewards)

    def retract_missing_reward(self, problem: Problem, state: Array, action: int) -> None:
        """Undo the count of a missing reward that has arrived late."""
        if self.is_active:
            cells = _encode_rows(problem, state[None])[0], action
            self.missing_counts[cells] = np.maximum(0, self.missing_counts[cells] - 1)

    def _compute_excess_rates(self, rows: Rows) -> Array:
        """Return each pair's missing rate, minus its row's lowest and one standard error."""
        missing, attempts = self.missing_counts[ALL_STATES], self.attempt_counts[ALL_STATES]
        prior_missing = PRIOR_ATTEMPTS * missing.sum() / attempts.sum()
        action_rates = (missing + prior_missing) / (attempts + PRIOR_ATTEMPTS)
        missing = self.missing_counts[:ALL_STATES][rows]
        attempts = self.attempt_counts[:ALL_STATES][rows] + PRIOR_ATTEMPTS
        rates = ((missing + PRIOR_ATTEMPTS * action_rates) / attempts).clip(0, 1)
        standard_errors = np.sqrt(rates * (1 - rates) / attempts)
        return np.asarray(np.maximum(0, rates - standard_errors - rates.min(axis=1, keepdims=True)))

    @cached_property
    def _candidate_rows(self) -> Array:
        """A superset of the rows with a missing reward, cached to avoid a scan for each action."""
        return np.flatnonzero(self.missing_counts[:ALL_STATES].any(axis=1))

    def _get_affected_rows(self) -> Array:
        rows = self._candidate_rows
        return np.asarray(rows[self.missing_counts[rows].any(axis=1)])

    def has_unequal_rates(self) -> bool:
        """Return whether, in any row, one action's missing rate clearly exceeds another's."""
        excess_rates = self._compute_excess_rates(self._get_affected_rows())
        return bool((excess_rates > 2 * MIN_EXCESS_RATE).any())

    def is_overriding_learner(self, learner: Learner) -> bool:
        """Return whether demotion changes over MIN_OVERRIDDEN_FRACTION of the greedy steps."""
        rows = self._get_affected_rows()
        preferences = learner.values(rows).preferences
        greedy_actions = get_greedy_actions(preferences)
        demoted_preferences = self.demote_preferences(preferences, rows)
        is_changed = greedy_actions != get_greedy_actions(demoted_preferences)
        excess_rates = self._compute_excess_rates(rows)[np.arange(len(rows)), greedy_actions]
        visits = self.attempt_counts[rows].sum(axis=1)
        overridden_visits = visits[is_changed & (excess_rates > MIN_EXCESS_RATE)].sum()
        total_visits = max(self.attempt_counts[:ALL_STATES].sum(), 1)
        return bool(overridden_visits / total_visits > MIN_OVERRIDDEN_FRACTION)

    def demote_preferences(self, preferences: Array, rows: Rows = EVERY_ROW) -> Array:
        """Return the demoted `preferences`. NaN stays NaN, so it is never recommended."""
        return np.where(np.isnan(preferences), np.nan, self.demote_table(preferences, rows=rows))

    def demote_table(
        self, table: Array, temperature: float | Array = 0.0, rows: Rows = EVERY_ROW
    ) -> Array:
        """Return `table` with its scores moved toward a floor below each row's minimum.

        `table` holds the feature rows `rows`. Columns after the actions' are not changed.
        """
        if not self.is_active or self.min_reward > self.max_reward:
            return table
        table = table.copy()
        scores = table[:, : self.attempt_counts.shape[1]]
        excess_rates = self._compute_excess_rates(rows)
        scores[:] = demote_scores(scores, excess_rates, self._get_margin(temperature))
        return table

    def get_demotion(self) -> Demotion | None:
        """Return the parameters of `demote_table`, for a policy that has no table."""
        if self.min_reward > self.max_reward:
            return None
        excess_rates = self._compute_excess_rates(EVERY_ROW).astype(float)
        return Demotion(excess_rates, float(self._get_margin(0.0)))

    def _get_margin(self, temperature: float | Array) -> float | Array:
        reward_scale = max(self.max_reward - self.min_reward, abs(self.min_reward)) or 1.0
        # An actor's scores have no unit, so the reward scale alone is not enough.
        return (reward_scale + MARGIN_TEMPERATURES * temperature) / self.tiling_count


def _encode_rows(problem: Problem, states: Array) -> Array:
    """Return each state's feature rows, followed by ALL_STATES."""
    rows = np.full((len(states), problem.features.active_count + 1), ALL_STATES)
    rows[:, :-1] = problem.features.encode(states)
    return rows
