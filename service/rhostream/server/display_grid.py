"""A policy evaluated at the center of every bin or tile. It is for display only.

A linear policy has no table, and evaluating a grid over many readings takes seconds. So requests
compute the grid in chunks, and periodic work evaluates only a sample of its rows.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from rhostream.core.state import AgentState
from rhostream_agents.learner import EVERY_ROW, PlanType
from rhostream_agents.policies.distributions import get_greedy_actions
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array

MAX_TILED_ROWS = 20_000  # a problem with more tiles has no grid
MAX_SAMPLE_ROWS = 4096
# The cost of a row depends on the model, so chunks double until one takes the target CPU time.
MIN_CHUNK_ROWS = 512
TARGET_CHUNK_SECONDS = 0.003


class DisplayGrid(NamedTuple):
    values: Array  # rows x actions; NaN where there is no estimate
    actions: Array  # the greedy action of each row, or -1
    notes: dict[int, str]  # by row: why the action with the highest value is not recommended
    unsure_rows: Array  # the rows whose greedy action is still uncertain


class GreedySample(NamedTuple):
    rows: Array
    actions: Array  # the greedy action of each of `rows`, or -1


def compute_grid(state: AgentState) -> DisplayGrid | None:
    """Return the full grid without yielding, or None if the problem has too many tiles."""
    row_count = _count_rows(state.agent.problem)
    return None if row_count is None else _evaluate_rows(state, EVERY_ROW, np.arange(row_count))


async def compute_grid_in_chunks(
    get_state: Callable[[], AgentState],
    get_plan_lock: Callable[[], asyncio.Lock],
    yield_control: Callable[[], Awaitable[None]],
) -> DisplayGrid | None:
    """Return `compute_grid` of the current state, and await `yield_control` between chunks.

    The plan lock is held throughout, so all chunks come from one evaluation plan. If the state or
    its learner is replaced meanwhile, the computation restarts.
    """
    while True:
        async with (lock := get_plan_lock()):
            if lock is not get_plan_lock():  # the state was replaced during the wait
                continue
            state = get_state()
            learner = state.agent.learner
            # A table is read without yielding: that is fast, and each transition may change it.
            if not learner.has_linear_policy(PlanType.EVALUATION):
                return compute_grid(state)
            rows = np.arange(learner.problem.features.row_count)
            chunks = []
            start = 0
            chunk_rows = MIN_CHUNK_ROWS
            while start < len(rows):
                await yield_control()
                if get_state() is not state or state.agent.learner is not learner:
                    break
                start_time = time.thread_time()
                selection = slice(start, start + chunk_rows)
                chunks.append(_evaluate_rows(state, selection, rows[selection]))
                start += chunk_rows
                if time.thread_time() - start_time < TARGET_CHUNK_SECONDS:
                    chunk_rows *= 2
            else:
                return _concatenate_chunks(chunks)


def sample_greedy_actions(state: AgentState) -> GreedySample | None:
    """Return the greedy actions of all rows, or of a fixed sample where they are costly."""
    problem = state.agent.problem
    if (row_count := _count_rows(problem)) is None:
        return None
    is_table_lookup = problem.is_discrete and not (
        problem.formulas.allow or state.agent.learner.has_linear_policy(PlanType.EVALUATION)
    )
    if problem.is_tiled or is_table_lookup or row_count <= MAX_SAMPLE_ROWS:
        rows = np.arange(row_count)
        preferences = _sum_tilings(state.policy_view.get_preferences(), problem)
    else:
        rows = np.unique(np.random.default_rng(0).integers(row_count, size=MAX_SAMPLE_ROWS))
        preferences = state.policy_view.get_preferences(rows)
    return GreedySample(rows, get_greedy_actions(preferences))


def _count_rows(problem: Problem) -> int | None:
    row_count = math.prod(field.size for field in problem.fields)
    return None if problem.is_tiled and row_count > MAX_TILED_ROWS else row_count


def _sum_tilings(table: Array, problem: Problem) -> Array:
    """Convert a `table` over the features of a tiled `problem` to one over the grid's rows."""
    if not problem.is_tiled:
        return table
    centers = problem.get_bin_centers(EVERY_ROW)
    return np.asarray(table[problem.features.encode(centers)].sum(axis=1))


def _evaluate_rows(state: AgentState, selection: slice, rows: Array) -> DisplayGrid:
    """Evaluate the learner's rows in `selection`, whose numbers in the grid are `rows`."""
    learner = state.agent.learner
    problem = state.agent.problem
    values = _sum_tilings(learner.values(selection).values, problem)
    actions = get_greedy_actions(
        _sum_tilings(state.policy_view.get_preferences(selection), problem)
    )
    tried_rows = np.flatnonzero(actions >= 0)
    support = learner.support(problem.get_bin_centers(rows[tried_rows]))
    unsure_rows = rows[tried_rows[support.is_uncertain(actions[tried_rows], values[tried_rows])]]
    # Only these rows can have a note, and `get_demotion_notes` evaluates each twice more.
    is_suboptimal = values[tried_rows, actions[tried_rows]] < np.fmax.reduce(
        values[tried_rows], axis=1
    )
    noted_rows = rows[tried_rows[is_suboptimal]]
    reasons = state.policy_view.get_demotion_notes(noted_rows) if len(noted_rows) else {}
    notes = {int(noted_rows[index]): reason for index, reason in sorted(reasons.items())}
    return DisplayGrid(values=values, actions=actions, notes=notes, unsure_rows=unsure_rows)


def _concatenate_chunks(chunks: list[DisplayGrid]) -> DisplayGrid:
    return DisplayGrid(
        values=np.concatenate([chunk.values for chunk in chunks]),
        actions=np.concatenate([chunk.actions for chunk in chunks]),
        notes={row: note for chunk in chunks for row, note in chunk.notes.items()},
        unsure_rows=np.concatenate([chunk.unsure_rows for chunk in chunks]),
    )
