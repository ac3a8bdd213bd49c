"""Average-reward policy iteration (Howard, 1960) on a graph of counts.

Each pair has a prior count of leading to an average state. That shrinks the value of a loop seen by
accident, and makes every policy unichain, with a single gain.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from rhostream_agents.model_based.config import PolicyIterationConfig
from rhostream_agents.model_based.models.exogenous import ExogenousFactor
from rhostream_agents.model_based.models.graph import TransitionGraph
from rhostream_agents.transitions import Array

TOLERANCE = 1e-6


class Solution(NamedTuple):
    q: Array  # for each pair
    policy: Array  # a pair for each node
    rho: float
    residual: float  # 0 once it has converged
    chain: PolicyChain

    @property
    def node_values(self) -> Array:
        return np.asarray(self.q[self.policy])


class FiniteMdp:
    """Mean rewards, durations and probabilities. `sums` has each edge's count, reward and time."""

    def __init__(
        self,
        graph: TransitionGraph,
        sums: Array,
        prior_count: Array | float,
        config: PolicyIterationConfig,
        exogenous: ExogenousFactor | None = None,
    ) -> None:
        self.graph = graph
        self.config = config
        count = sums[0]
        visits = np.maximum(graph.sum_by_pair(count), 1e-9)
        self._is_tried = visits > 1e-9
        self.reward, self.duration = (graph.sum_by_pair(x) / visits for x in sums[1:])
        self.edge_pair, self.edge_node = graph.edge_pair, graph.edge_node
        if exogenous is not None:
            self.edge_pair = np.append(self.edge_pair, exogenous.pair)
            self.edge_node = np.append(self.edge_node, exogenous.node)
            count = np.append(count, exogenous.compute_weights(count))
        self.sample_counts = np.bincount(self.edge_pair, count, len(visits))  # pooled ones too
        self.probability = count / (self.sample_counts + prior_count)[self.edge_pair]
        self.average_state = np.bincount(graph.pair_row, visits[:-1]) / visits[:-1].sum()

    def compute_next_values(self, node_values: Array) -> Array:
        weighted = self.probability * node_values[self.edge_node]
        return np.bincount(self.edge_pair, weighted, len(self.reward))

    def iterate_policy(
        self, bonus: Array | float, q: Array, may_explore: Array | bool = False
    ) -> Solution:
        """Return the optimal policy for reward + `bonus`, starting from the values `q`.

        A node takes the unknown pair if it has no other, and may take it where `may_explore`.
        """
        graph, reward = self.graph, self.reward + bonus
        options = np.where(self._is_tried[graph.node_pairs], graph.node_pairs, -1)
        has_unknown = (options < 0).all(axis=1) | may_explore
        options = np.column_stack([options, np.where(has_unknown, graph.unknown_pair, -1)])
        tolerance = 1e-9 * abs(reward).max()

        def select_greedy(q: Array) -> Array:
            # Rounded, so that a tie goes the same way whatever the scale of the rewards.
            ranks = np.append(np.round(q / (tolerance or 1)), -np.inf)
            return np.asarray(options[np.arange(len(options)), ranks[options].argmax(axis=1)])

        policy = select_greedy(q)
        for _ in range(self.config.max_improvements):
            solution = self.evaluate_policy(reward, policy, q, self.config.sweep_count)
            q = solution.q
            greedy = select_greedy(q)
            improves = q[greedy] > q[policy] + 100 * tolerance
            if not improves.any() and not solution.residual:
                break
            policy = np.where(improves, greedy, policy)
        return solution

    def evaluate_policy(self, reward: Array, policy: Array, q: Array, max_sweeps: int) -> Solution:
        chain = PolicyChain(self, policy)
        q = q.copy()
        q[chain.pairs], rho, residual = chain.solve_bellman(
            reward[chain.pairs], q[chain.pairs], max_sweeps
        )
        q = reward - rho * self.duration + self.compute_next_values(q[policy])
        return Solution(q, policy, rho, residual, chain)


class PolicyChain:
    """The Markov chain over the pairs that a policy uses."""

    def __init__(self, mdp: FiniteMdp, policy: Array) -> None:
        self._config = mdp.config
        is_used = np.zeros(len(mdp.reward), bool)
        is_used[policy] = True
        self.pairs = np.flatnonzero(is_used)
        self._size = len(self.pairs)
        index = np.cumsum(is_used) - 1
        edges = np.flatnonzero(is_used[mdp.edge_pair])
        self._source, self._target = (
            index[mdp.edge_pair[edges]],
            index[policy[mdp.edge_node[edges]]],
        )
        self._probability = mdp.probability[edges]
        self._duration = mdp.duration[self.pairs]
        if not self._duration.any():  # nothing that was tried is allowed, so there is no gain
            self._duration = np.ones(self._size)
        starts = index[policy[mdp.graph.unmasked_node]]
        self._start = np.bincount(starts, mdp.average_state, self._size)

    @cached_property
    def _bordered_matrix(self) -> Array:
        size = self._size + 1
        flat = np.bincount(self._source * size + self._target, self._probability, size * size)
        matrix = np.eye(size) - flat.reshape(size, size)
        matrix[:-1, -1], matrix[-1, :-1], matrix[-1, -1] = self._duration, self._start, 0
        return matrix

    @cached_property
    def _sparse_matrix(self) -> csr_array:
        return csr_array((self._probability, (self._source, self._target)), (self._size,) * 2)

    def solve_bellman(self, reward: Array, q: Array, max_sweeps: int) -> tuple[Array, float, float]:
        """Solve q = reward - rho * duration + P q, with q = 0 in the average state.

        Return q, rho, and the residual that remains.
        """
        if self._size <= self._config.max_dense_pairs:
            solution = np.linalg.solve(self._bordered_matrix, np.append(reward, 0))
            return solution[:-1], float(solution[-1]), 0.0
        start, duration = self._start, self._duration
        rates = reward[duration > 0] / duration[duration > 0]
        low, high = rates.min(), rates.max()
        q = q - start @ q
        for _ in range(max_sweeps):
            error = reward + self._sparse_matrix @ q - q
            rho = min(max(start @ error / (start @ duration), low), high)
            error = error - rho * duration
            q = q + self._config.damping * error
            if (residual := abs(error).max()) <= TOLERANCE * abs(reward).max():
                return q, float(rho), 0.0
        return q, float(rho), float(residual)

    def compute_frequencies(self) -> Array:
        """Return the stationary visits of each pair, per unit of time."""
        if self._size <= self._config.max_dense_pairs:
            unit = np.eye(1, self._size + 1, self._size)[0]
            return np.asarray(np.linalg.solve(self._bordered_matrix.T, unit)[:-1].clip(0))
        distribution: Array = self._start
        for _ in range(self._config.max_improvements * self._config.sweep_count):
            following = distribution @ self._sparse_matrix
            change = following + (1 - following.sum()) * self._start - distribution
            distribution = distribution + self._config.damping * change
            if abs(change).sum() <= TOLERANCE:
                break
        return distribution / float(distribution @ self._duration)
