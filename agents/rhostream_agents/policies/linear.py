"""The policy whose scores are linear in basis functions of the raw state. It has no table."""

from rhostream_agents.features.basis_functions import LinearActionValueFunction
from rhostream_agents.policies.demotion import Demotion, demote_scores
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policy import Policy
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import State


class LinearPolicy(Schema, tag="linear"):
    action_values: LinearActionValueFunction
    epsilon: float = 0.0
    demotion: Demotion | None = None

    def get_distribution(self, problem: Problem, state: State) -> Distribution:
        scores = self.action_values.get_scores(state)
        if demotion := self.demotion:
            excess = demotion.excess[problem.features.active(state)]
            (scores,) = demote_scores(scores[None], excess, demotion.margin)
        return Distribution(scores.tolist(), self.epsilon, regret=self.action_values.regret)


type AnyPolicy = Policy | LinearPolicy
