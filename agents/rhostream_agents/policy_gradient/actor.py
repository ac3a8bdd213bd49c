"""A softmax policy over preferences h(s, a), and the step along its gradient.

d ln p(a | s) / d h(s, b) = [b = a] - p(b | s)
"""

import math
from typing import NamedTuple

import numpy as np

from rhostream_agents.jit import jit_inline
from rhostream_agents.learner import Rows
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy, sum_rows
from rhostream_agents.problem import Problem
from rhostream_agents.schedules import Schedule, compute_rate
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.traces import Trace, add_to_trace, apply_trace
from rhostream_agents.td.weights import Weights, create_weights, get_value, get_visit_counts
from rhostream_agents.transitions import Array, State
from rhostream_agents.uncertainty import Support


class ActorContext(NamedTuple):
    h: Weights
    trace: Trace
    step_size: Schedule
    weight_decay: float  # keeps every action's probability from vanishing permanently
    allowed: Array  # the current step's action mask, which the caller writes
    probabilities: Array  # a buffer for one state


class Actor:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.h = create_weights(problem.shape, 0.0)

    def create_context(
        self, trace: Trace, step_size: Schedule, weight_decay: float
    ) -> ActorContext:
        allowed = np.empty(self._problem.actions, bool)
        return ActorContext(self.h, trace, step_size, weight_decay, allowed, np.empty(len(allowed)))

    def get_distribution(self, state: State) -> Distribution:
        scores = sum_rows(self.h.cells, self._problem.features.active(state))
        return Distribution(scores, temperature=1.0)

    def build_policy(self) -> Policy:
        return Policy(self.h.cells.copy(), temperature=1.0)

    def get_preferences(self, rows: Rows) -> Array:
        """Return h, with NaN for the unvisited pairs of a table."""
        has_value = (self.h.visits[rows] > 0) | self._problem.is_tiled
        return np.where(has_value, self.h.cells[rows], np.nan)

    def get_support(self, states: Array) -> Support:
        """Return visit counts without standard errors, since there are no action values."""
        visit_counts = get_visit_counts(self.h, self._problem, states)
        return Support.from_noise(visit_counts, math.nan, is_pooled=True)


@jit_inline
def update_actor(
    actor: ActorContext, steps: Steps, t: int, update_count: int, advantage: float, decay: float
) -> None:
    """z += step_size * gradient of ln p(a | s);  h += advantage * z;  z *= decay."""
    h, p = actor.h, actor.probabilities
    action = steps.action[t]
    tiling_count, action_count = steps.state.shape[1], h.cells.shape[1]
    step_size = compute_rate(actor.step_size, update_count, update_count)
    is_masked = actor.allowed[action]  # a mask that the source violated is ignored
    _compute_softmax(h, steps.state, t, actor.allowed, is_masked, p)
    max_increment = 0.0
    for k in range(tiling_count):
        row = steps.state[t, k]
        h.visits[row, action] += 1
        for b in range(action_count):
            h.cells[row, b] *= 1 - min(1.0, actor.weight_decay * step_size)
            if actor.allowed[b] or not is_masked:
                increment = step_size * ((b == action) - p[b]) / tiling_count
                add_to_trace(actor.trace, row * action_count + b, increment)
                max_increment = max(max_increment, abs(increment))
    apply_trace(actor.trace, h, advantage, decay, max_increment)


@jit_inline
def _compute_softmax(
    h: Weights, states: Array, t: int, allowed: Array, is_masked: bool, p: Array
) -> None:
    max_preference = -math.inf
    for b in range(len(p)):
        p[b] = get_value(h, states, t, b) if allowed[b] or not is_masked else -math.inf
        max_preference = max(max_preference, p[b])
    total = 0.0
    for b in range(len(p)):
        p[b] = math.exp(p[b] - max_preference)
        total += p[b]
    for b in range(len(p)):
        p[b] /= total
