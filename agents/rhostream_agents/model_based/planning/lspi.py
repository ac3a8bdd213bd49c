"""Least-squares policy iteration (LSPI; Lagoudakis and Parr, 2003), for many fields."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.sparse import csr_array

from rhostream_agents.features.basis_functions import QuadraticBasis
from rhostream_agents.model_based.config import LspiConfig
from rhostream_agents.model_based.models.base import FactoredModel, FieldSummary
from rhostream_agents.model_based.planning.approximate import (
    ApproximatePlanner,
    NodeMdp,
    NodeSolution,
)
from rhostream_agents.model_based.planning.axes import choose_knots
from rhostream_agents.transitions import Array

RIDGE = 1e-7


class SampledMdp(NodeMdp):
    """Half of its nodes are observed states, and half are such states with fields permuted."""

    basis: QuadraticBasis

    def __init__(self, model: FactoredModel, config: LspiConfig) -> None:
        self._config = config
        self.basis = basis = _build_basis(model.fields, config)
        self._start = basis.compute_features(model.start_states).mean(axis=0)
        data = model.transitions
        action_count, term_count = len(model.is_action_modeled), len(self._start)
        count = config.max_cells / (action_count * term_count * model.mean_outcome_count)
        count = int(
            min(
                max(count, 2 * term_count), config.max_states, config.max_states_per_row * len(data)
            )
        )
        # No quadratic fits everywhere, so states are sampled most where rewards were high.
        ranks = (
            uniform_filter1d(data.reward, config.reward_window_steps)
            .argsort(kind="stable")
            .argsort()
        )
        odds = np.exp(config.reward_focus * ranks / len(data))
        rng = np.random.default_rng(0)
        self.nodes = data.state[rng.choice(len(data), count, p=odds / odds.sum())]
        self.nodes[count // 2 :] = rng.permuted(self.nodes[count // 2 :], axis=0)
        self.visits = np.ones(count)
        self.masks = model.predict_masks(self.nodes).transpose(0, 2, 1)
        self._features = basis.compute_features(self.nodes)
        self.reward, self._duration = np.empty((2, action_count, count))
        self._next_features = np.empty((action_count, count, term_count))
        for action in range(action_count):
            outcomes = model.predict_outcomes(self.nodes, action)
            self.reward[action], self._duration[action] = outcomes.reward, outcomes.duration
            entries = outcomes.query_index, np.arange(len(outcomes.query_index))
            weights = csr_array((outcomes.continuation_probability, entries))
            self._next_features[action] = weights @ basis.compute_features(outcomes.next_state)

    def solve_values(self, reward: Array, discount: float, is_episodic: bool) -> NodeSolution:
        discount = min(discount, self._config.max_discount)
        features, next_features = self._features, self._next_features
        if not is_episodic:  # the first term is a constant, so it gives the termination probability
            next_features = next_features + (1 - next_features[:, :, :1]) * self._start
        next_features = discount * next_features
        ridge = RIDGE * len(features) * np.eye(features.shape[1])
        # It starts from the uniform policy, since an unstable policy has no useful values.
        policy = (self.masks / self.masks.sum(axis=1, keepdims=True)).mean(axis=0)
        for step in range(self._config.improvement_count):
            differences = features - np.einsum("as,ast->st", policy, next_features)
            if not is_episodic:  # rho replaces the constant
                differences[:, 0] = (policy * self._duration).sum(axis=0)
            moments = (policy * reward).sum(axis=0) @ features
            weights = np.linalg.lstsq(features.T @ differences + ridge, moments)[0]
            rho = 0.0 if is_episodic else float(weights[0])
            weights[0] *= is_episodic
            q = reward - rho * self._duration + next_features @ weights
            best = np.where(self.masks, q, -np.inf).argmax(axis=1, keepdims=True)
            greedy = (best == np.arange(len(q))[:, None]).mean(axis=0)
            policy += (greedy - policy) * (1 if step < 2 else 0.5)  # damped against oscillation
        return NodeSolution(q, rho, discount, 0.0 if is_episodic else float(self._start @ weights))

    def fit_weights(self, node_values: Array) -> Array:
        return np.asarray(np.linalg.lstsq(self._features, node_values.T, 1e-9)[0])


class LspiPlanner(ApproximatePlanner[SampledMdp]):
    def discretize_model(self, model: FactoredModel) -> SampledMdp:
        return SampledMdp(model, self.config.lspi)


def _build_basis(fields: Sequence[FieldSummary], config: LspiConfig) -> QuadraticBasis:
    """Return a quadratic, plus ramps between knots that give each field a curve."""
    inputs: list[tuple[int, float, float, float]] = []
    ramps: list[tuple[int, float, float, float]] = []
    for field in fields:
        n = field.column
        if field.period:
            inputs += [(n, phase, phase, field.period) for phase in (0.0, field.period / 4)]
        elif field.is_categorical:
            labels, counts = np.unique(field.values, return_counts=True)
            inputs += [(n, x, x, 0.0) for x in labels[np.argsort(-counts)[1 : config.max_labels]]]
        else:
            low, high = field.values.min(), field.values.max()
            margin = high - low or 1.0
            inputs.append((n, low - margin, high + margin, 0.0))
            knots = choose_knots(
                field, low, high, min(config.knot_count, config.max_ramps // len(fields))
            )
            knots[[0, -1]] = low - margin, high + margin
            ramps += [(n, below, above, 0.0) for below, above in pairwise(knots.tolist())]
    columns, lows, highs, periods = np.reshape([*inputs, *ramps], (-1, 4)).T
    paired_count = min(len(inputs), config.max_paired_inputs)
    return QuadraticBasis(columns.astype(int), lows, highs, periods, paired_count)
