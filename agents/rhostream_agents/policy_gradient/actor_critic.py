"""Actor-critic: the TD error updates a softmax actor.

h += actor_step_size * error * trace of the gradient of ln p(a | s)
"""

from typing import Annotated, Any, NamedTuple

from msgspec.structs import asdict

from rhostream_agents.jit import jit_inline
from rhostream_agents.learner import EVERY_ROW, Rows, Values
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy
from rhostream_agents.policy_gradient.actor import Actor, ActorContext, update_actor
from rhostream_agents.problem import Problem
from rhostream_agents.schedules import Decay, Power, build_schedule
from rhostream_agents.settings import constrain_number
from rhostream_agents.td.learner import get_or_default
from rhostream_agents.td.loop import compile_loop
from rhostream_agents.td.on_policy import OnPolicyState, TraceContext, is_continuation
from rhostream_agents.td.prediction import Prediction, update_td
from rhostream_agents.td.progress import Progress, Rates, compute_mean_abs_error
from rhostream_agents.td.settings import PredictionSettings
from rhostream_agents.td.steps import Steps
from rhostream_agents.td.traces import StoredTrace, Traces, clear_trace
from rhostream_agents.td.weights import Weights
from rhostream_agents.transitions import Array
from rhostream_agents.uncertainty import Support

TABLE_STEP_SIZE = 0.02
TILES_STEP_SIZE = 0.1
MAX_STEP_SIZE = 100
WEIGHT_DECAY = 1e-3
MAX_ADVANTAGE = 10.0


class ActorCriticSettings(PredictionSettings, frozen=True):
    actor_step_size: Annotated[float, constrain_number(0, MAX_STEP_SIZE)] | Decay | Power | None = (
        None
    )


class ActorCriticState(OnPolicyState):
    actor: Weights
    actor_traces: dict[int, StoredTrace]


class ActorCriticContext(NamedTuple):
    critic: TraceContext
    actor: ActorContext
    is_textbook: bool


@jit_inline
def update_actor_critic(
    v: Weights, steps: Steps, t: int, rates: Rates, progress: Progress, context: ActorCriticContext
) -> float:
    critic, actor = context.critic, context.actor
    has_predecessor = is_continuation(critic, steps, t)
    for action in range(len(actor.allowed)):
        actor.allowed[action] = critic.next_allowed[steps.stream[t], action] or not has_predecessor
    if not has_predecessor:
        clear_trace(actor.trace)
    advantage = error = update_td(v, steps, t, rates, progress, critic)
    if not context.is_textbook:
        # Normalizing makes learning invariant to the scale of rewards.
        scale = compute_mean_abs_error(progress, error)
        advantage = min(max(error / (scale if scale else 1.0), -MAX_ADVANTAGE), MAX_ADVANTAGE)
    update_actor(actor, steps, t, progress.update_count, advantage, rates.discount * critic.decay)
    return error


class ActorCritic(Prediction):
    Settings = ActorCriticSettings
    State = ActorCriticState
    loop = compile_loop(update_actor_critic)

    def __init__(self, problem: Problem, settings: ActorCriticSettings) -> None:
        super().__init__(problem, settings)
        default = TILES_STEP_SIZE if problem.is_tiled else TABLE_STEP_SIZE
        rate: Any = get_or_default(
            settings.actor_step_size, settings.step_size if settings.is_textbook else default
        )
        self._actor_step_size = build_schedule("actor_step_size", rate, MAX_STEP_SIZE)
        self._actor = Actor(problem)
        self._actor_traces = Traces(
            self._actor.h.cells.size, is_accumulating=True, is_textbook=settings.is_textbook
        )

    def _prepare_context(self, stream_count: int, step_count: int) -> ActorCriticContext:
        is_textbook = self.settings.is_textbook
        critic = super()._prepare_context(stream_count, step_count)
        actor = self._actor.create_context(
            self._actor_traces.active, self._actor_step_size, 0.0 if is_textbook else WEIGHT_DECAY
        )
        return ActorCriticContext(critic, actor, is_textbook)

    def _select_stream(self, stream: int) -> None:
        super()._select_stream(stream)
        self._actor_traces.select_stream(stream)

    def get_distribution(self, state: tuple[float, ...]) -> Distribution:
        return self._actor.get_distribution(state)

    def policy(self) -> Policy:
        return self._actor.build_policy()

    def values(self, rows: Rows = EVERY_ROW) -> Values:
        return Values(super().values(rows).values, self._actor.get_preferences(rows))

    def support(self, states: Array) -> Support:
        return self._actor.get_support(states)

    def state(self) -> ActorCriticState:
        traces = self._actor_traces.get_state()
        return ActorCriticState(**asdict(super().state()), actor=self._actor.h, actor_traces=traces)

    def load(self, state: ActorCriticState) -> None:
        super().load(state)
        self._actor.h = state.actor
        self._actor_traces.load_state(state.actor_traces if self._decay else {})

    def _clear_streams(self, state: ActorCriticState) -> None:
        super()._clear_streams(state)
        state.actor_traces = {}
