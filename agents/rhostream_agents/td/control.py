"""The base class of the learners that select actions by Q(s, a)."""

import operator
from typing import Any, ClassVar

from rhostream_agents.exploration import Exploration
from rhostream_agents.learner import EVERY_ROW, Rows, Values
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy, sum_rows
from rhostream_agents.problem import Problem
from rhostream_agents.schedules import Power, build_schedule
from rhostream_agents.settings import SettingError
from rhostream_agents.td.learner import TemporalDifference, get_or_default
from rhostream_agents.td.settings import MAX_TEMPERATURE
from rhostream_agents.transitions import Array, State


class Control(TemporalDifference):
    has_action_values = True
    epsilon: ClassVar[float | Power] = 0.1

    def __init__(self, problem: Problem, settings: Any) -> None:
        super().__init__(problem, settings)
        is_boltzmann = settings.temperature is not None
        if is_boltzmann and settings.epsilon is not None:
            raise SettingError("temperature: cannot be combined with epsilon; keep one")
        rate = (
            build_schedule("temperature", settings.temperature, MAX_TEMPERATURE)
            if is_boltzmann
            else build_schedule("epsilon", get_or_default(settings.epsilon, self.epsilon))
        )
        self._exploration = Exploration(
            rate,
            is_per_state=rate.power > 0 and not problem.is_tiled,
            is_boltzmann=is_boltzmann,
            # Disabled for average reward, where inaccurate early values would determine the policy.
            untried_first=self.discount is not None,
        )
        is_constant = rate.power == 0 and rate.start == rate.end
        self._constant_rates = self._exploration.get_rates(0, 0) if is_constant else None

    def get_distribution(self, state: State) -> Distribution:
        cells, visits, penalty = self.weights
        exploration = self._exploration
        rows = self.problem.features.active(state)
        scores = cells[rows[0]].tolist() if len(rows) == 1 else sum_rows(cells, rows)
        if penalty.size:
            scores = list(map(operator.sub, scores, penalty[rows[0]].tolist(), strict=True))
        if rates := self._constant_rates:
            return Distribution(scores, rates[0], rates[1], exploration.untried_first)
        visit_count = sum(visits[rows[0]].tolist()) if exploration.is_per_state else 0
        return exploration.get_distribution(scores, visit_count, self.progress.update_count)

    def has_local_updates(self) -> bool:
        is_rate_local = self._exploration.is_per_state or self._constant_rates is not None
        return is_rate_local and not self.problem.is_tiled

    def policy(self) -> Policy:
        return self._exploration.build_policy(
            self._get_scores(EVERY_ROW),
            lambda: self.weights.visits.sum(axis=1),
            self.progress.update_count,
        )

    def values(self, rows: Rows = EVERY_ROW) -> Values:
        return Values(self.weights.cells[rows].copy(), self._get_scores(rows))

    def _get_scores(self, rows: Rows) -> Array:
        penalty = self.weights.penalty
        scores: Array = self.weights.cells[rows] - (penalty[rows] if penalty.size else 0.0)
        return scores
