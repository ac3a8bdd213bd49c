"""Transitions for kernels, with each state encoded as the weight rows that it activates."""

from typing import Annotated, NamedTuple

import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit_inline
from rhostream_agents.problem import Problem
from rhostream_agents.streams import ensure_row_capacity
from rhostream_agents.transitions import COLUMN_DTYPES, Array, Transitions, select_rows


class Steps(NamedTuple):
    """The columns of `Transitions`, where a state is one weight row per tiling."""

    state: Annotated[Array, ArraySpec(np.int64, "count", "tilings")]
    action: Annotated[Array, ArraySpec(np.int16, "count")]
    reward: Annotated[Array, ArraySpec(np.float64, "count")]
    next_state: Annotated[Array, ArraySpec(np.int64, "count", "tilings")]
    next_action: Annotated[Array, ArraySpec(np.int16, "count")]
    next_allowed: Annotated[Array, ArraySpec(np.bool_, "count", "actions")]
    flags: Annotated[Array, ArraySpec(np.uint16, "count")]
    duration: Annotated[Array, ArraySpec(np.float64, "count")]
    stream: Annotated[Array, ArraySpec(np.int32, "count")]


def encode_steps(transitions: Transitions, problem: Problem) -> Steps:
    state, next_state = problem.encode_transitions(transitions)
    return Steps(
        state,
        transitions.action,
        transitions.reward,
        next_state,
        transitions.next_action,
        transitions.next_allowed,
        transitions.flags,
        transitions.duration,
        transitions.stream,
    )


def allocate_steps(row_count: int, problem: Problem) -> Steps:
    rows = (row_count, problem.features.active_count), np.int64
    layouts = {
        "state": rows,
        "next_state": rows,
        "next_allowed": ((row_count, problem.actions), bool),
    }
    return Steps(
        *[np.zeros(*layouts.get(name, (row_count, COLUMN_DTYPES[name]))) for name in Steps._fields]
    )


def select_steps(steps: Steps, rows: slice | Array) -> Steps:
    return Steps(*select_rows(steps, rows))


def ensure_step_capacity(steps: Steps, row_count: int) -> Steps:
    if row_count <= len(steps.reward):
        return steps
    return Steps(*[ensure_row_capacity(column, row_count) for column in steps])


@jit_inline
def compound_discount(discount: float, steps: Steps, t: int) -> float:
    """Return `discount ** duration`. The power costs as much as the rest of a step."""
    duration: float = steps.duration[t]
    return discount if duration == 1 else discount**duration


@jit_inline
def is_allowed(masks: Array, t: int, action: int) -> bool:
    return masks.shape[1] == 0 or bool(masks[t, action])


@jit_inline
def is_same_state(states: Array, t: int, other_states: Array, u: int) -> bool:
    is_equal = True
    for k in range(states.shape[1]):
        is_equal &= states[t, k] == other_states[u, k]
    return is_equal


@jit_inline
def copy_state(source: Array, t: int, target: Array, u: int) -> None:
    for k in range(source.shape[1]):
        target[u, k] = source[t, k]


@jit_inline
def copy_step(source: Steps, t: int, target: Steps, u: int) -> None:
    """Copy row `t` to row `u`. `target.next_allowed` must have a column per action."""
    copy_state(source.state, t, target.state, u)
    copy_state(source.next_state, t, target.next_state, u)
    for action in range(target.next_allowed.shape[1]):
        target.next_allowed[u, action] = is_allowed(source.next_allowed, t, action)
    target.action[u] = source.action[t]
    target.next_action[u] = source.next_action[t]
    target.reward[u] = source.reward[t]
    target.duration[u] = source.duration[t]
    target.flags[u] = source.flags[t]
    target.stream[u] = source.stream[t]
