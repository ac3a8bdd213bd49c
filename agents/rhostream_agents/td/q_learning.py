"""Q-learning (Watkins 1989). For a step of duration d:

error    = r + discount ** d * max Q(s', .) - Q(s, a)
Q(s, a) += step_size * error
"""

from rhostream_agents.jit import jit_inline
from rhostream_agents.td.control import Control
from rhostream_agents.td.loop import compile_loop
from rhostream_agents.td.progress import Progress, Rates
from rhostream_agents.td.settings import QLearningSettings
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.weights import Weights, get_max_value, get_value, update_value


@jit_inline
def update_q_learning(
    q: Weights, steps: Steps, t: int, rates: Rates, progress: Progress, _: None
) -> float:
    next_value = get_max_value(q, steps.next_state, t, steps.next_allowed)
    target = steps.reward[t] + rates.discount * next_value
    error: float = target - get_value(q, steps.state, t, steps.action[t])
    update_value(q, steps.state, t, steps.action[t], rates.step_size, error)
    return error


class QLearning(Control):
    Settings = QLearningSettings
    loop = compile_loop(update_q_learning)
