"""Differential Q-learning (Wan, Naik and Sutton 2021). For a step of duration d:

error    = r - rho * d + max Q(s', .) - Q(s, a)
Q(s, a) += step_size * error
rho     += eta * step_size * error
"""

from rhostream_agents.jit import jit_inline
from rhostream_agents.schedules import Power
from rhostream_agents.td.loop import compile_loop
from rhostream_agents.td.progress import Progress, Rates
from rhostream_agents.td.rare_action_correction import (
    CorrectedControl,
    EarlyVisitBuffer,
    record_early_visit,
)
from rhostream_agents.td.settings import DifferentialQSettings
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.weights import Weights, get_max_value, get_value, update_value


@jit_inline
def update_differential_q(
    q: Weights, steps: Steps, t: int, rates: Rates, progress: Progress, buffer: EarlyVisitBuffer
) -> float:
    next_value = get_max_value(q, steps.next_state, t, steps.next_allowed)
    target = steps.reward[t] - progress.rho * steps.duration[t] + next_value
    error: float = target - get_value(q, steps.state, t, steps.action[t])
    update_value(q, steps.state, t, steps.action[t], rates.step_size, error)
    progress.rho += rates.rho_step_size * error
    record_early_visit(buffer, q, steps, t)
    return error


class DifferentialQ(CorrectedControl):
    Settings = DifferentialQSettings
    epsilon = Power(power=0.5, scale=10, min=0.05)  # `min` lets the policy track a change
    loop = compile_loop(update_differential_q)
