"""What the default learner stores."""

from enum import StrEnum
from typing import Annotated

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.model_based.config import DEFAULT_CONFIG, ModelBasedConfig
from rhostream_agents.model_based.models.transition_counts import TransitionCounter
from rhostream_agents.model_based.novelty import NoveltyFilter
from rhostream_agents.model_based.replay_buffer import ReplayBuffer
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, Transitions


class Objective(StrEnum):
    """What is maximized: the reward per unit of time, or per episode."""

    RATE = "rate"
    EPISODE = "episode"


class ModelState(Schema):
    counter: TransitionCounter = msgspec.field(name="counting")
    replay_buffer: ReplayBuffer = msgspec.field(name="sample")
    novelty_filter: NoveltyFilter | None = msgspec.field(
        name="novelty"
    )  # once a buffer that keeps older rows is full
    episode_count: int = msgspec.field(
        name="episodes"
    )  # that have ended, among the steps that the buffer has seen
    baseline_step_count: int = msgspec.field(name="by_baseline")  # of those steps
    last_baseline_step: int | None = msgspec.field(
        name="baseline_at"
    )  # the index of the baseline's last step
    objective: Objective | None  # unless the settings give one; None until an episode terminates

    @classmethod
    def from_problem(
        cls, problem: Problem, config: ModelBasedConfig = DEFAULT_CONFIG
    ) -> ModelState:
        limits = config.replay_buffer
        capacity = limits.tabular_rows  # counts need transitions only to be validated on
        if problem.can_generalize:
            capacity = min(limits.regression_rows, limits.max_cells // len(problem.fields))
        buffer = ReplayBuffer.create_empty(capacity, keeps_older=problem.can_generalize)
        return cls(
            TransitionCounter.from_problem(problem, config.drift), buffer, None, 0, 0, None, None
        )

    def buffer_rows(self, batch: Transitions, problem: Problem, pinned_fraction: float) -> None:
        """Add `batch`. Once the buffer is full, its rows set the strata of the novelty filter."""
        buffer = self.replay_buffer
        if not buffer.keeps_older or buffer.total_count + len(batch) <= buffer.capacity:
            buffer.add_rows(batch)
            return
        if self.novelty_filter is None or self.novelty_filter.axes is None:
            if (free_count := buffer.capacity - buffer.total_count) > 0:
                buffer.add_rows(batch[:free_count])
                batch = batch[free_count:]
            rows = buffer.get_latest(buffer.capacity)
            max_rows = int(pinned_fraction * len(rows))
            self.novelty_filter = NoveltyFilter.from_states(problem, rows.state, max_rows)
            buffer.pin_rows(
                buffer.total_count
                - len(rows)
                + self.novelty_filter.select_rows(rows, problem.actions)
            )
        buffer.pin_rows(
            buffer.total_count + self.novelty_filter.select_rows(batch, problem.actions)
        )
        buffer.add_rows(batch)

    @property
    def step_count(self) -> int:
        return self.counter.counts.step_count


class BehaviorState(Schema):
    """What acting has derived from the behavior plan."""

    table: Annotated[list[Array] | None, ArraySpec(np.floating, "rows", "actions")]
    refit_deadlines: tuple[int, int] | None = msgspec.field(name="watch_deadlines")
