"""From scores to a distribution over actions. A score of NaN marks an untried action."""

import copy
import math
from collections.abc import Sequence
from random import Random

import msgspec
import numpy as np

from rhostream_agents.transitions import AllowedActions, Array


def get_best_actions(scores: Sequence[float], allowed: Sequence[int] | None) -> list[int]:
    """Return the tried actions among `allowed` that share the highest score, if any."""
    best_actions: list[int] = []
    max_score = -math.inf
    for action in allowed or range(len(scores)):
        score = scores[action]
        if score > max_score:
            best_actions = [action]
            max_score = score
        elif score == max_score:
            best_actions.append(action)
    return best_actions


def get_greedy_actions(preferences: Array) -> Array:
    """Return the best action in each row of `preferences`, or -1 where none was tried."""
    is_untried = np.isnan(preferences)
    best_actions = np.where(is_untried, -np.inf, preferences).argmax(axis=1)
    return np.where(is_untried.all(axis=1), -1, best_actions)


class Distribution(msgspec.Struct, frozen=True, gc=False):
    """How to choose an action in one state.

    It is a softmax if `temperature` > 0; otherwise inverse gap weighting if `regret` > 0, which
    bounds the expected cost of exploring per step; and otherwise epsilon-greedy.
    """

    scores: list[float]
    epsilon: float = 0.0
    temperature: float = 0.0
    untried_first: bool = False
    regret: float = 0.0

    def get_probabilities(self, allowed: AllowedActions) -> dict[int, float]:
        """Return the probability of each action in `allowed`."""
        actions = allowed or range(len(self.scores))
        if self.temperature > 0:
            weights, total = self._compute_softmax(actions)
            probabilities = [weight / total for weight in weights]
        elif self.regret > 0:
            probabilities = self._compute_inverse_gap_weights(actions)
        else:
            greedy_actions = set(self._get_greedy_set(actions))
            exploring = self.epsilon / len(actions)
            greedy = exploring + (1 - self.epsilon) / len(greedy_actions)
            probabilities = [greedy if a in greedy_actions else exploring for a in actions]
        return dict(zip(actions, probabilities, strict=True))

    def sample_action(self, allowed: AllowedActions, rng: Random) -> tuple[int, float]:
        """Draw one of `allowed`, and return it with its probability."""
        actions = allowed or range(len(self.scores))
        if self.temperature > 0:
            weights, total = self._compute_softmax(actions)
            index = _find_interval(weights, rng.random() * total)
            return actions[index], weights[index] / total
        if self.regret > 0:
            weights = self._compute_inverse_gap_weights(actions)
            index = _find_interval(weights, rng.random())
            return actions[index], weights[index]
        epsilon = self.epsilon
        greedy_actions = self._get_greedy_set(actions)
        candidates = actions if rng.random() < epsilon else greedy_actions
        action = candidates[int(rng.random() * len(candidates))]
        if action in greedy_actions:
            return action, epsilon / len(actions) + (1 - epsilon) / len(greedy_actions)
        return action, epsilon / len(actions)

    def prefer_baseline(self, baseline: int, allowed: AllowedActions) -> Distribution:
        """Return a copy whose only greedy action is `baseline`, unless another scores higher."""
        best_actions = get_best_actions(self.scores, allowed)
        is_best = baseline in best_actions
        if self.temperature > 0 or not (is_best or math.isnan(self.scores[baseline])):
            return self
        scores = list(self.scores)
        scores[baseline] = (
            math.nextafter(scores[best_actions[0]], math.inf) if best_actions else 0.0
        )
        return copy.replace(self, scores=scores, untried_first=self.untried_first and is_best)

    @property
    def exploration_rate(self) -> float:
        """Epsilon, or for the other methods the probability of not taking the likeliest action."""
        if self.temperature or self.regret:
            return 1 - max(self.get_probabilities(None).values())
        return self.epsilon

    def _get_greedy_set(self, actions: Sequence[int]) -> Sequence[int]:
        """Return those of `actions` that epsilon-greedy takes when it does not explore."""
        scores = self.scores
        if self.untried_first and math.isnan(sum(scores)):
            untried = [action for action in actions if math.isnan(scores[action])]
            if untried:
                return untried
        return get_best_actions(scores, actions) or actions

    def _compute_softmax(self, actions: Sequence[int]) -> tuple[list[float], float]:
        """Return the weights of `actions` and their sum. An untried action gets weight 1."""
        scores = self.scores
        max_score = -math.inf
        for action in actions:
            if scores[action] > max_score:
                max_score = scores[action]
        weights = []
        total = 0.0
        for action in actions:
            score = scores[action]
            weight = math.exp((score - max_score) / self.temperature) if score < max_score else 1.0
            weights.append(weight)
            total += weight
        return weights, total

    def _compute_inverse_gap_weights(self, actions: Sequence[int]) -> list[float]:
        """Return 1 / (k + gap * (k - 1) / regret) for k `actions`; the best share the rest."""
        action_count = len(actions)
        weights = [self.scores[action] for action in actions]
        max_score = max(weights)
        slope = (action_count - 1) / self.regret
        best_indices = []
        total = 0.0
        for index, score in enumerate(weights):
            if score == max_score:
                best_indices.append(index)
            else:
                weights[index] = 1 / (action_count + (max_score - score) * slope)
                total += weights[index]
        for index in best_indices:
            weights[index] = (1 - total) / len(best_indices)
        return weights


def _find_interval(widths: list[float], point: float) -> int:
    """Return the index of the interval that contains `point`, with `widths` laid end to end."""
    for index, width in enumerate(widths):
        point -= width
        if point < 0:
            return index
    return len(widths) - 1
