"""The tabular policy, which a learner on a table or on tiles returns."""

import numpy as np

from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, State


def sum_rows(table: Array, rows: list[int]) -> list[float]:
    """Return a state's scores: the sum of the `rows` of `table` that the state activates."""
    total = table[rows[0]] if len(rows) == 1 else np.add.reduce(table.take(rows, 0))
    scores: list[float] = total.tolist()
    return scores


class Policy(Schema, tag="tabular"):
    """`table` has a score for each row of the features and each action; NaN means untried.

    If `epsilon` or `temperature` is None, it depends on the state, and is an extra column.
    """

    table: Array
    epsilon: float | None = 0.0
    temperature: float | None = 0.0
    untried_first: bool = False

    def get_distribution(self, problem: Problem, state: State) -> Distribution:
        return self.get_row_distribution(problem.features.active(state))

    def get_row_distribution(self, rows: list[int]) -> Distribution:
        """Return the distribution in the state that activates `rows`."""
        scores = sum_rows(self.table, rows)
        epsilon = scores.pop() if self.epsilon is None else self.epsilon
        temperature = scores.pop() if self.temperature is None else self.temperature
        return Distribution(scores, epsilon, temperature, self.untried_first)
