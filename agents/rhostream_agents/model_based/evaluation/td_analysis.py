"""Real transitions under a plan's values: their TD targets, and the gaps of the actions taken.

An action's gap is the amount by which its value falls short of the greedy action's.
"""

from typing import NamedTuple

import numpy as np

from rhostream_agents.model_based.config import EvaluationConfig
from rhostream_agents.model_based.planning.base import Plan
from rhostream_agents.model_based.replay_buffer import AFTER_GAP
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import (
    BY_BASELINE,
    EPISODE_END,
    FIRST,
    TERMINATED,
    Array,
    Transitions,
    expand_masks,
)

CHUNK_CELLS = 2**20


class BellmanEquation(NamedTuple):
    """A plan, and the parameters of the equation that its values solve."""

    plan: Plan
    rho: float
    discount: float
    terminal_value: float


class TdAnalysis:
    """Its arrays have an entry for each of `rows`."""

    def __init__(
        self,
        problem: Problem,
        rows: Transitions,
        equation: BellmanEquation,
        config: EvaluationConfig,
    ) -> None:
        self.rows = rows
        self.config = config
        self.order = np.argsort(rows.stream, kind="stable")  # each stream's rows together
        earlier, later = self.order[:-1], self.order[1:]
        is_linked, follows_end = np.zeros((2, len(rows)), bool)
        is_linked[later] = rows.stream[later] == rows.stream[earlier]
        is_linked &= rows.flags & AFTER_GAP == 0
        follows_end[later] = is_linked[later] & (rows.flags[earlier] & EPISODE_END != 0)
        self.starts_episode = follows_end | (~is_linked & (rows.flags & FIRST != 0))
        self.continues_episode = is_linked & ~follows_end & (rows.flags & FIRST == 0)
        # A state's mask is known only from the transition that led there.
        next_masks = expand_masks(rows.next_allowed, problem.actions)
        masks = np.full_like(next_masks, next_masks.all())
        masks[later] |= next_masks[earlier] & self.continues_episode[later, None]
        masks[np.arange(len(rows)), rows.action] = True
        masks = problem.formulas.restrict_masks(rows.state, masks)
        next_masks = problem.formulas.restrict_masks(rows.next_state, next_masks)

        current = _compare_actions(problem, equation.plan, rows.state, masks, rows.action)
        self.greedy_action = current.greedy_action
        self.action_value = current.action_value
        self.gap = current.greedy_value - current.action_value
        self.uniform_gap = float(current.mean_gap.mean())  # the uniform policy's regret
        following = _compare_actions(
            problem, equation.plan, rows.next_state, next_masks, rows.action
        )
        self.next_value = np.where(
            rows.flags & TERMINATED, equation.terminal_value, following.greedy_value
        )
        # Another policy than this learner's chose these actions.
        self.is_external = np.isnan(rows.probability) | (rows.flags & BY_BASELINE != 0)
        # Where an earlier plan's greedy action is now thought worse, no step has tested that yet.
        self.untested_gap = self.gap * (
            ~self.is_external & (rows.probability * masks.sum(axis=1) > 1)
        )
        self.target = rows.reward - equation.rho * rows.duration
        self.target += equation.discount * self.next_value
        self.td_error = self.target - self.action_value

    @property
    def folds(self) -> Array:
        """Each row's fold. A block of one stream's consecutive steps is held out together."""
        folds = np.empty(len(self.order), np.int64)
        folds[self.order] = (
            np.arange(len(folds)) // self.config.block_steps % self.config.fold_count
        )
        return folds


class _ActionComparison(NamedTuple):
    greedy_action: Array
    greedy_value: Array
    action_value: Array
    mean_gap: Array


def _compare_actions(
    problem: Problem, plan: Plan, states: Array, masks: Array, actions: Array
) -> _ActionComparison:
    chunks = []
    size = CHUNK_CELLS // problem.actions
    for rows in (slice(start, start + size) for start in range(0, len(states), size)):
        values, preferences = plan.compute_values(problem, states[rows])
        greedy = np.where(masks[rows] & ~np.isnan(preferences), preferences, -np.inf).argmax(axis=1)
        best, taken = (
            np.nan_to_num(values[np.arange(len(values)), x]) for x in (greedy, actions[rows])
        )
        gaps = np.nan_to_num(best[:, None] - values) * masks[rows]
        chunks.append((greedy, best, taken, gaps.sum(axis=1) / masks[rows].sum(axis=1)))
    return _ActionComparison(*map(np.concatenate, zip(*chunks, strict=True)))
