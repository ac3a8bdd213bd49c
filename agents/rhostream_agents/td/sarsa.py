"""SARSA(lambda) (Rummery and Niranjan 1994). For a step of duration d, with the trace z:

error = r - rho * d + discount ** d * Q(s', a') - Q(s, a)
Q    += step_size * error * z
rho  += eta * step_size * error

With a discount rho stays 0, and without one the discount is 1. Where a' is unknown, as after a
truncated episode, the greedy action is used.
"""

from rhostream_agents.jit import jit_inline
from rhostream_agents.td.control import Control
from rhostream_agents.td.loop import compile_loop
from rhostream_agents.td.on_policy import OnPolicy, TraceContext, update_with_trace
from rhostream_agents.td.progress import Progress, Rates
from rhostream_agents.td.settings import SarsaSettings
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.weights import Weights, get_max_value, get_value
from rhostream_agents.transitions import NO_ACTION


@jit_inline
def update_sarsa(
    q: Weights, steps: Steps, t: int, rates: Rates, progress: Progress, context: TraceContext
) -> float:
    if steps.next_action[t] == NO_ACTION:
        next_value = get_max_value(q, steps.next_state, t, steps.next_allowed)
    else:
        next_value = get_value(q, steps.next_state, t, steps.next_action[t])
    target = steps.reward[t] - progress.rho * steps.duration[t] + rates.discount * next_value
    error: float = target - get_value(q, steps.state, t, steps.action[t])
    update_with_trace(context, q, steps, t, steps.action[t], rates, error)
    progress.rho += rates.rho_step_size * error
    return error


class Sarsa(OnPolicy, Control):
    Settings = SarsaSettings
    needs_next_action = True
    loop = compile_loop(update_sarsa)

    def has_local_updates(self) -> bool:
        return super().has_local_updates() and not self._decay
