"""R-learning (Schwartz 1993): Q-learning for average reward. For a step of duration d:

target   = r - rho * d + max Q(s', .)
Q(s, a) += step_size * (target - Q(s, a))
rho     += rho_step_size * (target - Q(s, a)),  if a is now greedy
"""

from rhostream_agents.jit import jit_inline
from rhostream_agents.schedules import Decay, Power
from rhostream_agents.td.learner import get_or_default
from rhostream_agents.td.loop import compile_loop
from rhostream_agents.td.progress import Progress, Rates
from rhostream_agents.td.rare_action_correction import (
    CorrectedControl,
    EarlyVisitBuffer,
    record_early_visit,
)
from rhostream_agents.td.settings import RLearningSettings
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.weights import Weights, get_max_value, get_value, is_greedy, update_value

RHO_STEP_SIZE = 0.01


@jit_inline
def update_r_learning(
    q: Weights, steps: Steps, t: int, rates: Rates, progress: Progress, buffer: EarlyVisitBuffer
) -> float:
    action = steps.action[t]
    next_value = get_max_value(q, steps.next_state, t, steps.next_allowed)
    target = steps.reward[t] - progress.rho * steps.duration[t] + next_value
    error: float = target - get_value(q, steps.state, t, action)
    update_value(q, steps.state, t, action, rates.step_size, error)
    if is_greedy(q, steps.state, t, action):
        progress.rho += rates.rho_step_size * (target - get_value(q, steps.state, t, action))
    record_early_visit(buffer, q, steps, t)
    return error


class RLearning(CorrectedControl):
    Settings = RLearningSettings
    loop = compile_loop(update_r_learning)

    def _get_rho_rates(self) -> tuple[float | Decay | Power, float]:
        return get_or_default(self.settings.rho_step_size, RHO_STEP_SIZE), 0.0
