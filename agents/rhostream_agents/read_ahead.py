"""Passing single transitions to the learner before the other stages have processed them.

The stages cost far more per batch than per row. A program that acts after every transition needs
only the learner to be up to date, so the other stages get those transitions later, as one batch.
"""

import numpy as np

from rhostream_agents.agent import Agent
from rhostream_agents.learner import MAX_READ_AHEAD_ROWS, DivergenceError
from rhostream_agents.safety.outlier_filter import (
    DURATION_COLUMN,
    FIRST_FIELD_COLUMN,
    REWARD_COLUMN,
)
from rhostream_agents.stages import is_pass_through
from rhostream_agents.transitions import UNREWARDED, Transition


class ReadAhead:
    """Valid until the agent next applies its stages. The learner must not be a PlanningLearner."""

    def __init__(self, agent: Agent, stream_count: int) -> None:
        self._agent = agent
        self._stream_count = stream_count
        self.was_diverged = agent.has_diverged
        self.row_count = 0  # the rows that were passed to the learner
        self._row_limit = int(agent.get_steps_until_review()) if is_pass_through(agent) else 0
        if not self._row_limit:
            return
        self._learn_rows = agent.learner.create_row_learner(stream_count, self._row_limit)
        bounds = agent.outliers.bounds.T.tolist()
        if not agent.config.filters_outliers:
            bounds = [[-np.inf, np.inf]] * len(bounds)
        self._min_reward, self._max_reward = bounds[REWARD_COLUMN]
        self._max_duration = bounds[DURATION_COLUMN][1]
        is_screened = np.isfinite(agent.config.outlier_thresholds[FIRST_FIELD_COLUMN:]).tolist()
        self._field_bounds = [
            (index, low, high)
            for index, (low, high) in enumerate(bounds[FIRST_FIELD_COLUMN:])
            if is_screened[index]
        ]

    def learn_rows(self, pending_rows: list[Transition]) -> bool:
        """Learn `pending_rows` from index `row_count`. Return False if the stages must run."""
        rows = pending_rows[self.row_count :]
        if len(pending_rows) >= self._row_limit or not 0 < len(rows) <= MAX_READ_AHEAD_ROWS:
            return False
        # A value within the range that has been accepted so far cannot be an outlier.
        for row in rows:
            if (
                not self._min_reward <= row.reward <= self._max_reward
                or row.duration > self._max_duration
                or row.flags & UNREWARDED
                or row.stream >= self._stream_count
            ):
                return False
            for index, low, high in self._field_bounds:
                if not (low <= row.state[index] <= high and low <= row.next_state[index] <= high):
                    return False
        self.row_count += len(rows)
        try:
            self._learn_rows(rows)
        except DivergenceError:
            self._agent.restore_checkpoint()
            self._row_limit = 0
            return False
        return True
