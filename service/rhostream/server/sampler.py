"""An agent's throughput, exploration rate and policy changes, sampled about once a second."""

import random
import time
from collections import deque

import numpy as np

from rhostream.core.state import AgentState
from rhostream.server.display_grid import GreedySample, sample_greedy_actions
from rhostream_agents.policy_view import PROBE_STATE_COUNT
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array

RATE_WINDOW_SECONDS = 10
# The time budgets for sampling policies.
MAX_AGENT_TIME_FRACTION = 0.01
MAX_TOTAL_TIME_FRACTION = 0.03


class StatisticsSampler:
    def __init__(self) -> None:
        self.policy_change_count = 0
        self.exploration_rate: float | None = None
        self._transition_counts: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW_SECONDS + 1)
        self.reset_policy()

    def reset_policy(self) -> None:
        """Discard the last sample of the policy, since new settings may have other states."""
        self._greedy_sample: GreedySample | None = None
        self._sampled_revision = -1
        self._next_sample_time = 0.0

    @property
    def transitions_per_second(self) -> float:
        if len(self._transition_counts) < 2:
            return 0.0
        start_time, start_count = self._transition_counts[0]
        end_time, end_count = self._transition_counts[-1]
        return (end_count - start_count) / (end_time - start_time) if end_time > start_time else 0.0

    @property
    def tried_rows(self) -> Array:
        """The sampled rows of the display grid that have a greedy action; row 0 if none has."""
        sample = self._greedy_sample
        rows = () if sample is None else sample.rows[sample.actions >= 0]
        return np.asarray(rows if len(rows) else [0])

    def record_sample(self, state: AgentState, agent_count: int) -> None:
        now = time.monotonic()
        agent = state.agent
        self._transition_counts.append((now, agent.statistics.transition_count))
        if now >= self._next_sample_time and agent.revision != self._sampled_revision:
            self._count_policy_changes(sample_greedy_actions(state))
            self.exploration_rate = self._estimate_exploration_rate(state)
            self._sampled_revision = agent.revision
            delay_factor = max(agent_count / MAX_TOTAL_TIME_FRACTION, 1 / MAX_AGENT_TIME_FRACTION)
            jitter = random.uniform(0.5, 1.5)  # staggers the samples of similar agents
            self._next_sample_time = now + (time.monotonic() - now) * delay_factor * jitter

    def _count_policy_changes(self, sample: GreedySample | None) -> None:
        previous_sample = self._greedy_sample
        self._greedy_sample = sample
        if previous_sample and sample and len(previous_sample.rows) == len(sample.rows):
            has_changed = (previous_sample.actions >= 0) & (
                previous_sample.actions != sample.actions
            )
            self.policy_change_count += int(has_changed.sum())

    def _estimate_exploration_rate(self, state: AgentState) -> float:
        if (measured_rate := state.policy_view.measure_exploration()) is not None:
            return measured_rate
        probes = self._select_probe_states(state.agent.problem).tolist()
        rates = [
            state.policy_view.get_distribution(tuple(probe)).exploration_rate for probe in probes
        ]
        return sum(rates) / len(rates)

    def _select_probe_states(self, problem: Problem) -> Array:
        if not problem.is_tiled:
            rows = self.tried_rows
            return problem.get_bin_centers(rows[:: len(rows) // PROBE_STATE_COUNT + 1])
        rng = np.random.default_rng(0)
        columns = [
            field.get_bin_centers(rng.integers(field.size, size=PROBE_STATE_COUNT))
            for field in problem.fields
        ]
        return np.column_stack(columns).astype(float)
