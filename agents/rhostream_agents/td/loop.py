"""The loop that applies an update rule to steps. It is compiled once per rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rhostream_agents.jit import jit, jit_inline
from rhostream_agents.td.pending import PendingSteps, complete_pending_step, defer_incomplete_step
from rhostream_agents.td.progress import Hyperparameters, Progress, Rates, begin_step, end_step
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.weights import Weights
from rhostream_agents.transitions import Array

# Far above any value that valid rewards can produce, and far below overflow.
DIVERGENCE_THRESHOLD = 1e100


class LoopState(NamedTuple):
    q: Weights
    parameters: Hyperparameters
    progress: Array  # one `Progress` record
    step_size: Array  # the buffer for `Rates.step_size`
    pending: PendingSteps


# Updates the weights and rho for step t, and returns the TD error. `Any` is the rule's context.
type Rule = Callable[[Weights, Steps, int, Rates, Progress, Any], float]


def compile_loop(rule: Rule) -> Any:
    """Return a static method that learns `steps[start:stop]`, and returns False on divergence."""

    def run_loop(state: LoopState, context: Any, steps: Steps, start: int, stop: int) -> bool:
        pending = state.pending
        progress: Progress = state.progress[0]
        for t in range(start, stop):
            if complete_pending_step(pending, steps, t):
                row: Any = np.intp(steps.stream[t])  # the type of `t`, or the rule compiles twice
                _learn_step(rule, state, context, pending.steps, row)
            if not defer_incomplete_step(pending, steps, t):
                _learn_step(rule, state, context, steps, t)
        return bool(progress.mean_abs_error + abs(progress.rho) < DIVERGENCE_THRESHOLD)

    run_loop.__qualname__ = rule.__name__  # gives each rule a separate cache file
    return staticmethod(jit(run_loop))


@jit_inline
def _learn_step(rule: Rule, state: LoopState, context: Any, steps: Steps, t: int) -> None:
    progress = state.progress[0]
    rates = begin_step(state.q, steps, t, state.parameters, progress, state.step_size)
    end_step(progress, rule(state.q, steps, t, rates, progress, context))
