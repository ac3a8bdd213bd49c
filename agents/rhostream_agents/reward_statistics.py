"""Statistics of the observed rewards, durations and actions, independent of any learner."""

import math
from typing import Annotated

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, Transitions

CHECKPOINT_INTERVAL = 500  # transitions between checkpoints
WINDOW_INTERVALS = 20  # complete intervals in the window of the recent statistics


class RewardCheckpoint(Schema):
    """The totals at a multiple of CHECKPOINT_INTERVAL."""

    total_reward: float = msgspec.field(name="reward")
    total_time: float = msgspec.field(name="time")
    action_counts: Annotated[Array, ArraySpec(np.int64, "actions")] = msgspec.field(name="actions")


class RewardStatistics(Schema):
    """Totals that are summed in log order, with their last few checkpoints."""

    transition_count: int = msgspec.field(name="count")
    total_reward: float = msgspec.field(name="reward")
    total_time: float = msgspec.field(name="time")
    action_counts: Annotated[Array, ArraySpec(np.int64, "actions")] = msgspec.field(name="actions")
    checkpoints: list[RewardCheckpoint] = msgspec.field(name="marks")
    max_abs_reward: float = msgspec.field(name="largest_reward")
    min_duration: float = msgspec.field(name="shortest")
    max_duration: float = msgspec.field(name="longest")

    @classmethod
    def create_empty(cls, action_count: int) -> RewardStatistics:
        return cls(
            transition_count=0,
            total_reward=0.0,
            total_time=0.0,
            action_counts=np.zeros(action_count, np.int64),
            checkpoints=[RewardCheckpoint(0.0, 0.0, np.zeros(action_count, np.int64))],
            max_abs_reward=0.0,
            min_duration=math.inf,
            max_duration=0.0,
        )

    def add_rows(self, transitions: Transitions) -> None:
        start = 0
        row_count = len(transitions)
        while start < row_count:
            rows_to_checkpoint = CHECKPOINT_INTERVAL - self.transition_count % CHECKPOINT_INTERVAL
            end = min(row_count, start + rows_to_checkpoint)
            (
                self.total_reward,
                self.total_time,
                self.max_abs_reward,
                self.min_duration,
                self.max_duration,
            ) = _accumulate_rows(
                transitions.action,
                transitions.reward,
                transitions.duration,
                start,
                end,
                self.action_counts,
                self.total_reward,
                self.total_time,
                self.max_abs_reward,
                self.min_duration,
                self.max_duration,
            )
            self.transition_count += end - start
            start = end
            if self.transition_count % CHECKPOINT_INTERVAL == 0:
                checkpoint = RewardCheckpoint(
                    self.total_reward, self.total_time, self.action_counts.copy()
                )
                self.checkpoints = [*self.checkpoints[-WINDOW_INTERVALS:], checkpoint]

    def remap_actions(self, new_indices: Array, action_count: int) -> None:
        """Move each action's count to its entry in `new_indices`, or drop it if that is -1."""
        is_retained = new_indices >= 0
        records: list[RewardStatistics | RewardCheckpoint] = [self, *self.checkpoints]
        for record in records:
            counts = np.bincount(
                new_indices[is_retained], record.action_counts[is_retained], action_count
            )
            record.action_counts = counts.astype(np.int64)

    @property
    def reward_rate(self) -> float | None:
        """The reward per unit of time over about the last 10,000 transitions."""
        oldest = self.checkpoints[0]
        elapsed_time = self.total_time - oldest.total_time
        recent_reward = self.total_reward - oldest.total_reward
        return recent_reward / elapsed_time if elapsed_time > 0 else None

    @property
    def action_shares(self) -> list[float]:
        """Each action's relative frequency, over the same window as `reward_rate`."""
        counts = self.action_counts - self.checkpoints[0].action_counts
        return list((counts / counts.sum()).tolist()) if counts.any() else []


@jit
def _accumulate_rows(
    action: Array,
    reward: Array,
    duration: Array,
    start: int,
    end: int,
    action_counts: Array,
    total_reward: float,
    total_time: float,
    max_abs_reward: float,
    min_duration: float,
    max_duration: float,
) -> tuple[float, float, float, float, float]:
    """Return the last five arguments updated. `np.sum` would round by batch boundaries."""
    for t in range(start, end):
        action_counts[action[t]] += 1
        total_reward += reward[t]
        total_time += duration[t]
        max_abs_reward = max(max_abs_reward, abs(reward[t]))
        min_duration = min(min_duration, duration[t])
        max_duration = max(max_duration, duration[t])
    return total_reward, total_time, max_abs_reward, min_duration, max_duration
