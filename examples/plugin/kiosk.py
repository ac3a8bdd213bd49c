"""A simulator and a learner. pyproject.toml registers both as entry points."""

import numpy as np

from rhostream_agents.learner import EVERY_ROW, Learner, Values
from rhostream_agents.policy import Policy
from rhostream_agents.schemas import Schema
from rhostream_agents.settings import Settings, Share
from rhostream_envs.task import Outcome, Task


class Kiosk(Task):
    """A quick snack pays 2 and takes 1 s; a meal pays `meal` and takes 10 s."""

    def __init__(self, meal=5.0):
        super().__init__({"counter": ["open"]}, ["snack", "meal"])
        self.meal_reward = meal

    def outcomes(self, state, action):
        reward, duration = [(2.0, 1.0), (self.meal_reward, 10.0)][action]
        yield Outcome(probability=1.0, next_state=state, reward=reward, duration=duration)


class MyopicSettings(Settings, frozen=True):
    epsilon: Share = 0.1


class MyopicState(Schema):
    total: np.ndarray
    visits: np.ndarray


class Myopic(Learner):
    """A learner that maximizes the mean immediate reward, and ignores the next state."""

    Settings = MyopicSettings
    State = MyopicState  # persisted across restarts

    def __init__(self, problem, settings):
        super().__init__(problem, settings)
        self.epsilon = settings.epsilon
        self.reward_sums = np.zeros(problem.shape)
        self.visit_counts = np.zeros(problem.shape)

    def learn(self, transitions):
        pairs = self.problem.features.encode(transitions.state), transitions.action[:, None]
        np.add.at(self.reward_sums, pairs, transitions.reward[:, None])
        np.add.at(self.visit_counts, pairs, 1)

    def values(self, rows=EVERY_ROW):
        counts = self.visit_counts[rows]
        means = self.reward_sums[rows] / np.where(counts > 0, counts, np.nan)
        return Values(values=means, preferences=means)

    def policy(self):
        return Policy(self.values().preferences, self.epsilon, untried_first=True)

    def state(self):
        return MyopicState(total=self.reward_sums, visits=self.visit_counts)

    def load(self, state):
        self.reward_sums = state.total
        self.visit_counts = state.visits
