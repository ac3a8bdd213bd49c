"""The evidence behind a learner's values, and tests for an unreliable greedy action."""

from typing import NamedTuple

import numpy as np

from rhostream_agents.transitions import Array

MIN_VISITS = 10
# The number of standard errors by which a value may be wrong.
Z_SCORE = 2
SMALL_SAMPLE_Z_SCORE = 4  # below MIN_VISITS
POOLED_Z_SCORE = 0.002  # pooled errors are correlated, so only a tie is too close
MASKED_AFTER_VISITS = 100  # the state visits after which an untried action counts as masked


class Support(NamedTuple):
    """Arrays of states x actions, with NaN where a learner has no such statistic."""

    visit_counts: Array
    standard_errors: Array  # approximate
    is_pooled: bool = False  # the visits were to similar states, so the errors are correlated

    @classmethod
    def from_noise(
        cls, visits: Array, noise_std: float, is_pooled: bool, max_samples: float = np.inf
    ) -> Support:
        """Return the support of values that each average at most `max_samples` noisy targets."""
        sample_counts = np.where(visits, visits, np.nan).clip(max=max_samples)
        return cls(visits, noise_std / np.sqrt(sample_counts), is_pooled)

    def has_few_visits(self, greedy_actions: Array) -> Array:
        """Return for each state whether its greedy action has fewer than MIN_VISITS."""
        visits = self.visit_counts[np.arange(len(greedy_actions)), greedy_actions]
        return np.asarray(visits < MIN_VISITS)

    def has_near_tie(self, greedy_actions: Array, values: Array) -> Array:
        """Return for each state whether another action is within the error of the greedy action."""
        greedy_cells = np.arange(len(greedy_actions))[:, None], greedy_actions[:, None]
        z_scores = np.where(self.visit_counts < MIN_VISITS, SMALL_SAMPLE_Z_SCORE, Z_SCORE)
        margins = self.standard_errors * (POOLED_Z_SCORE if self.is_pooled else z_scores)
        is_close = values[greedy_cells] - values < np.hypot(margins[greedy_cells], margins)
        if not self.is_pooled:
            state_visits = self.visit_counts.sum(axis=1, keepdims=True)
            is_close |= (self.visit_counts == 0) & (state_visits < MASKED_AFTER_VISITS)
        is_close[greedy_cells] = False
        return np.asarray(is_close.any(axis=1))

    def is_uncertain(self, greedy_actions: Array, values: Array) -> Array:
        """Return for each state `has_few_visits` or `has_near_tie`; False for action -1."""
        has_near_tie = self.has_near_tie(greedy_actions, values)
        is_unreliable = self.has_few_visits(greedy_actions) | has_near_tie
        return np.asarray(is_unreliable & (greedy_actions >= 0))
