"""TD(lambda) (Sutton 1988), for the behavior policy. For a step of duration d:

error = r - rho * d + discount ** d * V(s') - V(s)
V    += step_size * error * z
rho  += eta * step_size * error

With a discount rho stays 0, and without one the discount is 1.
"""

from typing import ClassVar

import numpy as np

from rhostream_agents.jit import jit_inline
from rhostream_agents.learner import EVERY_ROW, Rows, Values
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy
from rhostream_agents.settings import Settings
from rhostream_agents.td.loop import compile_loop
from rhostream_agents.td.on_policy import OnPolicy, TraceContext, update_with_trace
from rhostream_agents.td.progress import Progress, Rates
from rhostream_agents.td.settings import PredictionSettings
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.weights import Weights, get_value
from rhostream_agents.transitions import State
from rhostream_agents.uniform import (
    build_uniform_policy,
    create_nan_table,
    get_uniform_distribution,
)


@jit_inline
def update_td(
    v: Weights, steps: Steps, t: int, rates: Rates, progress: Progress, context: TraceContext
) -> float:
    next_value = get_value(v, steps.next_state, t, 0)
    target = steps.reward[t] - progress.rho * steps.duration[t] + rates.discount * next_value
    error: float = target - get_value(v, steps.state, t, 0)
    update_with_trace(context, v, steps, t, 0, rates, error)
    progress.rho += rates.rho_step_size * error
    return error


class Prediction(OnPolicy):
    """A learner of V(s), which recommends no action."""

    Settings: ClassVar[type[Settings]] = PredictionSettings
    loop = compile_loop(update_td)

    def values(self, rows: Rows = EVERY_ROW) -> Values:
        """Return V(s), repeated for each action."""
        values = np.repeat(self.weights.cells[rows], self.problem.actions, axis=1)
        return Values(values, create_nan_table(self.problem, rows))

    def get_distribution(self, state: State) -> Distribution:
        return get_uniform_distribution(self.problem)

    def has_local_updates(self) -> bool:
        return not (self.problem.is_tiled or self._decay)

    def policy(self) -> Policy:
        return build_uniform_policy(self.problem)
