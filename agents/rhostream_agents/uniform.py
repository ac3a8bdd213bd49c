"""The uniform random policy, which learns nothing and serves as an experimental control."""

import math

import numpy as np

from rhostream_agents.learner import EVERY_ROW, Learner, Rows, Values
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, State, Transitions


def create_nan_table(problem: Problem, rows: Rows = EVERY_ROW) -> Array:
    return np.array(np.broadcast_to(np.nan, problem.shape)[rows], order="C")


def get_uniform_distribution(problem: Problem) -> Distribution:
    return Distribution([math.nan] * problem.actions, epsilon=1.0)


def build_uniform_policy(problem: Problem) -> Policy:
    return Policy(create_nan_table(problem), epsilon=1.0)


class Uniform(Learner):
    def learn(self, transitions: Transitions) -> None:
        pass

    def get_distribution(self, state: State) -> Distribution:
        return get_uniform_distribution(self.problem)

    def has_local_updates(self) -> bool:
        return True

    def policy(self) -> Policy:
        return build_uniform_policy(self.problem)

    def values(self, rows: Rows = EVERY_ROW) -> Values:
        return Values(create_nan_table(self.problem, rows), create_nan_table(self.problem, rows))

    def state(self) -> Schema:
        return Schema()

    def load(self, state: Schema) -> None:
        pass
