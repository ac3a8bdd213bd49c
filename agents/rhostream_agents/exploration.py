"""Epsilon-greedy and Boltzmann exploration for value-based learners."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy
from rhostream_agents.schedules import Schedule, compute_rate, fill_rates
from rhostream_agents.transitions import Array


class Exploration(NamedTuple):
    rate: Schedule  # the temperature if `is_boltzmann`, otherwise epsilon
    is_per_state: bool  # `rate` decays with each state's visits, instead of the total step count
    is_boltzmann: bool = False
    untried_first: bool = False

    def get_distribution(
        self, scores: list[float], visit_count: int, step_count: int
    ) -> Distribution:
        return Distribution(scores, *self.get_rates(visit_count, step_count), self.untried_first)

    def build_policy(
        self, scores: Array, get_visits: Callable[[], Array], step_count: int
    ) -> Policy:
        if not self.is_per_state:
            return Policy(scores, *self.get_rates(step_count, step_count), self.untried_first)
        rates = np.empty(len(scores))
        fill_rates(self.rate, get_visits().astype(float), step_count + 1, rates)
        epsilon, temperature = (0.0, None) if self.is_boltzmann else (None, 0.0)
        return Policy(np.column_stack([scores, rates]), epsilon, temperature, self.untried_first)

    def get_rates(self, visit_count: int, step_count: int) -> tuple[float, float]:
        """Return epsilon and the temperature."""
        decay_steps = visit_count if self.is_per_state else step_count
        rate = compute_rate(self.rate, decay_steps + 1, step_count + 1)
        return (0.0, rate) if self.is_boltzmann else (rate, 0.0)
