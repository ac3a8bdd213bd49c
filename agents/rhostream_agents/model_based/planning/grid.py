"""Modified policy iteration (Puterman and Shin, 1978) on an interpolation grid."""

import math

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array, vstack

from rhostream_agents.features.basis_functions import Grid
from rhostream_agents.model_based.config import GridConfig
from rhostream_agents.model_based.models.base import FactoredModel
from rhostream_agents.model_based.planning.approximate import (
    ApproximatePlanner,
    NodeMdp,
    NodeSolution,
    get_reward_std,
)
from rhostream_agents.model_based.planning.axes import build_axes, count_min_nodes
from rhostream_agents.model_based.planning.interpolation import interpolate_states
from rhostream_agents.transitions import Array

VECTOR_READS = 6  # for each node in a sweep, beside the matrix


class GridMdp(NodeMdp):
    basis: Grid

    def __init__(self, model: FactoredModel, grid: Grid, config: GridConfig) -> None:
        self._config = config
        self.basis = grid
        self.nodes = grid.build_nodes(
            np.quantile(model.transitions.state, 0.5, 0, method="nearest")
        )
        self.masks = model.predict_masks(self.nodes).transpose(0, 2, 1).copy()
        self.reward, self._duration = np.empty((2, *self.masks.shape[1:]))
        matrices = []
        for action in range(len(self.reward)):
            outcomes = model.predict_outcomes(self.nodes, action)
            self.reward[action], self._duration[action] = outcomes.reward, outcomes.duration
            weights = outcomes.continuation_probability
            matrices.append(
                interpolate_states(grid, outcomes.next_state, outcomes.query_index, weights)
            )
        self._matrix = vstack(matrices, "csr")
        self._termination = 1 - self._matrix.sum(axis=1).reshape(self.reward.shape)
        self.visits = np.asarray(interpolate_states(grid, model.transitions.state).sum(axis=0))
        self._start = np.asarray(interpolate_states(grid, model.start_states).mean(axis=0))

    def fit_weights(self, node_values: Array) -> Array:
        return np.ascontiguousarray(node_values.T)

    def solve_values(
        self, reward: Array, discount: float, is_episodic: bool, guess: Array | None = None
    ) -> NodeSolution:
        config, nodes = self._config, np.arange(len(self.nodes))
        q = reward if guess is None else guess
        distribution = self.visits / self.visits.sum()
        log_masks = np.where(self.masks, 0, -np.inf)
        work = self._matrix.nnz * (2 + config.sweep_count * len(self.masks) / len(reward))
        work += config.sweep_count * VECTOR_READS * len(nodes)
        count = np.clip(config.max_work / work, config.min_improvements, config.max_improvements)
        rho = 0.0
        gaps = np.inf
        for _ in range(int(count)):
            policy = (q + log_masks).argmax(axis=1)  # draws x nodes
            v, policy_reward, duration, termination = (
                x[policy, nodes].mean(axis=0)
                for x in (q, reward, self._duration, self._termination)
            )
            matrix: csr_array = sum(self._matrix[draw * len(nodes) + nodes] for draw in policy)
            matrix *= discount / len(policy)
            for _ in range(config.sweep_count):
                error = policy_reward + matrix @ v - v
                if not is_episodic:
                    error += discount * termination * (self._start @ v)
                    rho = (distribution @ error) / (distribution @ duration)
                    error -= rho * duration
                v += config.damping * error
            q = reward + discount * (self._matrix @ v).reshape(reward.shape)
            if not is_episodic:
                q += discount * self._termination * (self._start @ v) - rho * self._duration
            old_gaps, gaps = gaps, q.max(axis=0) - q
            if abs(gaps - old_gaps).max() < config.tolerance * (gaps @ distribution).mean():
                break
        return NodeSolution(q, float(rho), discount, 0.0 if is_episodic else float(self._start @ v))


class GridPlanner(ApproximatePlanner[GridMdp]):
    def can_solve(self, model: FactoredModel) -> bool:
        """Return whether an affordable grid resolves each field of `model` well enough."""
        config = self.config.grid
        node_count = config.max_edges / _count_outcome_edges(model) / config.expected_scenarios
        return count_min_nodes(model.fields, config) <= min(config.max_nodes, node_count)

    def discretize_model(self, model: FactoredModel) -> GridMdp:
        config = self.config.grid
        edge_count = min(config.max_edges, config.edges_per_row * len(model.transitions))
        outcome_count = edge_count / _count_outcome_edges(model)
        # A coarse axis needs few scenarios, and few scenarios leave room for a finer axis.
        axes = build_axes(model.fields, outcome_count / config.expected_scenarios, config)
        spacings = (np.diff(axis.knots) if len(axis.knots) > 1 else [0] for axis in axes)
        model = model.with_resolution(
            [np.quantile(x, config.spacing_quantile) / 2 for x in spacings]
        )
        axes = build_axes(model.fields, outcome_count / model.mean_outcome_count, config)
        return GridMdp(model, Grid(axes), config)

    def break_ties(self, model: FactoredModel, mdp: GridMdp, q: Array) -> Array:
        """Favor the action taken most near each node, since a steady policy hides all effects."""
        data = model.transitions
        one_hot = np.ones(len(data)), (data.action, np.arange(len(data)))
        counts = csr_array(one_hot, (len(q), len(data))) @ interpolate_states(mdp.basis, data.state)
        scale = self.config.grid.tie_break * get_reward_std(model)
        return np.asarray(q + scale * (counts.toarray() / (mdp.visits + 1)))

    def add_exploration_bonus(
        self, model: FactoredModel, mdp: GridMdp, reward: Array, greedy: NodeSolution
    ) -> Array:
        """Solve again with a count-based bonus, from smoothed visits of the controlled fields."""
        config, shape = self.config.grid, mdp.basis.shape
        exogenous = tuple(n for n, field in enumerate(model.fields) if not field.is_controlled)
        visits = mdp.visits.reshape(shape).sum(axis=exogenous, keepdims=True)
        widths = [
            0 if field.is_categorical else config.novelty_bandwidth * (size - 1)
            for field, size in zip(model.fields, visits.shape, strict=True)
        ]
        # The kernel is scaled to a peak of 1, by about sqrt(2 pi) widths along each axis.
        nearby = gaussian_filter(visits, widths) * math.prod(max(1, 2.5 * x) for x in widths)
        novelty = np.broadcast_to(1 / np.sqrt(1 + nearby), shape).ravel()
        scale = (get_reward_std(model) or 1.0) * min(1, config.novelty_steps / self.step_count)
        is_episodic = self.horizon is not None
        return mdp.solve_values(reward + scale * novelty, greedy.discount, is_episodic, greedy.q).q


def _count_outcome_edges(model: FactoredModel) -> float:
    """Return the edges for one outcome of each action. A field that lands on a knot adds fewer."""
    corner_count = 1 + len(model.fields) - sum(field.is_exact for field in model.fields) / 2
    return len(model.is_action_modeled) * corner_count
