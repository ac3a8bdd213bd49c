"""Detection of diverging values, with a checkpoint of the last stable state to roll back to."""

from typing import Any

import msgspec

from rhostream_agents.learner import IterativeLearner
from rhostream_agents.reward_statistics import RewardStatistics
from rhostream_agents.schemas import Schema

# Thresholds on the mean TD error, as multiples of the largest reward that one step can earn.
MAX_STABLE_ERROR = 1e2
DIVERGENCE_THRESHOLD = 1e6


class DivergenceDetector(Schema):
    checkpoint: Any  # a state of the learner; None stands for the initial state
    has_diverged: bool = msgspec.field(name="stopped")

    def detect_divergence(
        self,
        learner: IterativeLearner,
        td_error: float,
        statistics: RewardStatistics,
        may_checkpoint: bool,
    ) -> bool:
        """Return whether `td_error` shows divergence. If `may_checkpoint`, save a stable state."""
        max_reward = max(statistics.max_abs_reward, abs(learner.initial_value or 0.0))
        scale = max_reward * statistics.max_duration / statistics.min_duration
        if td_error <= MAX_STABLE_ERROR * scale and may_checkpoint:
            self.checkpoint = None  # so that two checkpoints are never in memory at once
            self.checkpoint = learner.create_checkpoint()
        return td_error > DIVERGENCE_THRESHOLD * scale
