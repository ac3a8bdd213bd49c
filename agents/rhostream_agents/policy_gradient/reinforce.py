"""REINFORCE (Williams 1992). When an episode ends, for each step t with its return G:

    h += step_size * discount ** t * G * gradient of ln p(a | s)

Except in textbook mode, G is standardized by recent returns, and discount ** t is omitted.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from rhostream_agents.jit import jit, jit_inline
from rhostream_agents.learner import EVERY_ROW, Learner, Rows, Values
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy
from rhostream_agents.policy_gradient.actor import Actor, ActorContext, update_actor
from rhostream_agents.problem import Problem
from rhostream_agents.schedules import Rate, build_schedule
from rhostream_agents.schemas import Schema, to_record_array
from rhostream_agents.settings import Settings, Share
from rhostream_agents.streams import split_stream_runs
from rhostream_agents.td.learner import get_or_default
from rhostream_agents.td.settings import InitialValue
from rhostream_agents.td.steps import (
    Steps,
    allocate_steps,
    compound_discount,
    copy_step,
    encode_steps,
    ensure_step_capacity,
    is_same_state,
    select_steps,
)
from rhostream_agents.td.traces import Traces
from rhostream_agents.td.weights import Weights
from rhostream_agents.transitions import EPISODE_END, FIRST, Array, Transitions
from rhostream_agents.uncertainty import Support
from rhostream_agents.uniform import create_nan_table

STEP_SIZE = 0.1
MAX_EPISODE_LENGTH = 10_000  # longer episodes are truncated, to bound memory
RETURN_WINDOW = 2000


class ReinforceSettings(Settings, frozen=True):
    step_size: Rate = None
    initial_value: InitialValue | None = None  # the initial preferences are equal for any value
    discount: Share = 0.99


class ReturnStatistics(Schema):
    count: int
    mean: float
    variance: float


class ReinforceState(Schema):
    actor: Weights
    return_statistics: ReturnStatistics = msgspec.field(name="returns")
    episodes: dict[int, Steps]  # each stream's unfinished episode


class Episode(NamedTuple):
    steps: Steps  # only the first `size` rows are valid
    size: int


class ReturnContext(NamedTuple):
    discount: float
    is_textbook: bool
    statistics: Array  # one `ReturnStatistics` record
    returns: Array  # a buffer for one episode


class Reinforce(Learner):
    Settings = ReinforceSettings
    State = ReinforceState

    def __init__(self, problem: Problem, settings: ReinforceSettings) -> None:
        super().__init__(problem, settings)
        self._discount = float(settings.discount)
        self._step_size = build_schedule("step_size", get_or_default(settings.step_size, STEP_SIZE))
        self._is_textbook = settings.initial_value is not None and settings.step_size is not None
        self._actor = Actor(problem)
        self._statistics = to_record_array(ReturnStatistics(0, 0.0, 0.0))
        self._trace = Traces(
            self._actor.h.cells.size, is_accumulating=True, is_textbook=True
        ).active
        self._episodes: dict[int, Episode] = {}
        self._empty_episode = Episode(allocate_steps(0, problem), 0)

    def learn(self, transitions: Transitions) -> None:
        steps = encode_steps(transitions, self.problem)
        actor = self._actor.create_context(self._trace, self._step_size, weight_decay=0.0)
        for rows in split_stream_runs(steps.stream):
            stream = steps.stream.item(rows.start)
            episode = self._episodes.pop(stream, self._empty_episode)
            capacity = min(episode.size + rows.stop - rows.start, MAX_EPISODE_LENGTH)
            episode = Episode(ensure_step_capacity(episode.steps, capacity), episode.size)
            returns = np.empty(capacity)
            context = ReturnContext(self._discount, self._is_textbook, self._statistics, returns)
            if size := _extend_episode(actor, context, episode, steps, rows.start, rows.stop):
                self._episodes[stream] = Episode(episode.steps, size)

    def get_distribution(self, state: tuple[float, ...]) -> Distribution:
        return self._actor.get_distribution(state)

    def policy(self) -> Policy:
        return self._actor.build_policy()

    def values(self, rows: Rows = EVERY_ROW) -> Values:
        return Values(create_nan_table(self.problem, rows), self._actor.get_preferences(rows))

    def support(self, states: Array) -> Support:
        return self._actor.get_support(states)

    def state(self) -> ReinforceState:
        episodes = {n: select_steps(e.steps, slice(e.size)) for n, e in self._episodes.items()}
        return ReinforceState(self._actor.h, ReturnStatistics(*self._statistics.item()), episodes)

    def load(self, state: ReinforceState) -> None:
        self._actor.h = state.actor
        self._statistics = to_record_array(state.return_statistics)
        self._episodes = {
            n: Episode(steps, len(steps.reward)) for n, steps in state.episodes.items()
        }


@jit
def _extend_episode(
    actor: ActorContext,
    context: ReturnContext,
    episode: Episode,
    steps: Steps,
    start: int,
    stop: int,
) -> int:
    """Append one stream's steps, learn each completed episode, and return the remaining size."""
    buffer, size = episode.steps, episode.size
    for t in range(start, stop):
        # After a discontinuity, the buffered steps' returns are unknown.
        if size and (
            steps.flags[t] & FIRST or not is_same_state(buffer.next_state, size - 1, steps.state, t)
        ):
            size = 0
        copy_step(steps, t, buffer, size)
        size += 1
        if steps.flags[t] & EPISODE_END or size == MAX_EPISODE_LENGTH:
            _learn_episode(actor, context, buffer, size)
            size = 0
    return size


@jit_inline
def _learn_episode(actor: ActorContext, context: ReturnContext, steps: Steps, size: int) -> None:
    returns = context.returns
    statistics = context.statistics[0]
    g = 0.0
    for t in range(size - 1, -1, -1):
        g = returns[t] = steps.reward[t] + compound_discount(context.discount, steps, t) * g
    weight = 1.0
    for t in range(size):
        statistics.count += 1
        for action in range(len(actor.allowed)):
            actor.allowed[action] = t == 0 or steps.next_allowed[t - 1, action]
        g = returns[t]
        advantage = g * weight if context.is_textbook else _standardize_return(g, statistics)
        update_actor(actor, steps, t, statistics.count, advantage, 0.0)
        weight *= compound_discount(context.discount, steps, t)


@jit_inline
def _standardize_return(g: float, statistics: ReturnStatistics) -> float:
    """Add `g` to `statistics`, and then return its z-score."""
    weight = 1 / min(statistics.count, RETURN_WINDOW)
    delta = g - statistics.mean
    statistics.mean += weight * delta
    deviation = g - statistics.mean
    statistics.variance += weight * (delta * deviation - statistics.variance)
    return deviation / math.sqrt(statistics.variance) if statistics.variance > 0 else 0.0
