"""Finding an exogenous factor of a tabular state, such as a price, a load or the weather.

If the factor's next level depends on its current level alone, all pairs can pool their samples of
its moves. It is searched for in the state index, as (index // stride) % size, so it is found
whether or not the states were declared as fields.
"""

import math
from dataclasses import dataclass

import numpy as np

from rhostream_agents.model_based.config import TabularModelConfig
from rhostream_agents.model_based.models.counts import N
from rhostream_agents.model_based.models.graph import TransitionGraph
from rhostream_agents.transitions import Array


@dataclass(frozen=True)
class ExogenousFactor:
    """A group is a pair and the rest of its next state. It gets a synthetic edge for each move."""

    size: int
    max_samples: float
    edge_move: Array  # level * size + next level; these two describe the real edges
    edge_group: Array
    pair: Array  # these four describe the synthetic edges
    node: Array
    group: Array
    move: Array

    def compute_weights(self, count: Array) -> Array:
        """Return the samples that each synthetic edge is worth, given each real edge's `count`."""
        moves = np.bincount(self.edge_move, count, self.size**2).reshape(self.size, -1)
        totals = np.maximum(moves.sum(axis=1), 1e-9)
        weights = np.bincount(self.edge_group, count)[self.group]
        weights *= (moves / totals[:, None]).ravel()[self.move]
        pair_weights = np.maximum(np.bincount(self.pair, weights)[self.pair], 1e-9)
        others = np.maximum(totals[self.move // self.size] - pair_weights, 0)
        weights = weights / pair_weights * self.max_samples * others
        return np.asarray(weights / (self.max_samples + others))


def find_exogenous_factor(
    graph: TransitionGraph, state_count: int, config: TabularModelConfig
) -> ExogenousFactor | None:
    count = graph.sums[N]
    arrivals = np.unique(graph.edge_node)
    # Synthetic edges carry no mask, so each state must always allow the same actions.
    masks_vary = len(arrivals) != len(np.unique(graph.node_state[arrivals]))
    if len(count) > config.max_exogenous_edges or masks_vary or graph.node_state[-1] >= state_count:
        return None
    state, action = np.divmod(graph.pair_ids[graph.edge_pair], graph.masks.shape[1])
    next_state = graph.node_state[graph.edge_node]
    sizes = range(min(config.max_exogenous_levels, state_count // 2), 1, -1)
    for size in (size for size in sizes if state_count % size == 0):
        for stride in (1, state_count // size):  # the last field, or the first
            level, next_level = state // stride % size, next_state // stride % size
            move = level * size + next_level
            moves = np.bincount(move, count, size**2).reshape(size, size)
            matrix = moves / np.maximum(moves.sum(axis=1, keepdims=True), 1e-9)
            rest = graph.edge_pair * state_count + next_state - next_level * stride
            causes = action * size + level, state, graph.edge_pair, rest
            if not all(_is_independent(x, move, count, matrix, config.exogenous_z) for x in causes):
                continue
            groups, first_edges, edge_group = np.unique(
                rest, return_index=True, return_inverse=True
            )
            group, target_level = np.nonzero(matrix[level[first_edges]])
            pair, target = np.divmod(groups[group] + target_level * stride, state_count)
            row = np.searchsorted(graph.states, target).clip(max=len(graph.states) - 1)
            if not (is_visited := graph.states[row] == target).any():
                return None
            moves = level[first_edges][group] * size + target_level
            edges = (x[is_visited] for x in (pair, graph.unmasked_node[row], group, moves))
            return ExogenousFactor(size, config.max_pooled_samples, move, edge_group, *edges)
    return None


def _is_independent(cause: Array, move: Array, count: Array, matrix: Array, z: float) -> bool:
    """Test by Pearson's chi-squared that `cause` adds nothing to the transition `matrix`."""
    size = len(matrix)
    cells, first_edges, cell = np.unique(
        cause * size + move % size, return_index=True, return_inverse=True
    )
    _, first_cells, row = np.unique(cells // size, return_index=True, return_inverse=True)
    observed = np.bincount(cell, count)
    probability = matrix.ravel()[move[first_edges]]
    statistic = (observed**2 / np.bincount(row, observed)[row] / probability).sum() - observed.sum()
    fanout = (matrix > 0).sum(axis=1)
    degrees = (fanout[move[first_edges[first_cells]] // size] - 1).sum()
    degrees -= (fanout[fanout > 0] - 1).sum()
    return bool(fanout.max() > 1 and statistic <= degrees + z * math.sqrt(2 * degrees) + 1e-6)
