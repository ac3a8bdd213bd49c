"""Counts indexed for planning.

A node is a state together with the actions allowed on arrival, and a policy selects a pair for each
node. One extra pair, the last, stands for all unknown pairs: it leads to an average state.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from rhostream_agents.model_based.models.counts import (
    DD,
    MASK_BITS,
    NODE_BITS,
    NODE_MASK,
    RD,
    RR,
    Counts,
    D,
    N,
    R,
)
from rhostream_agents.transitions import Array


class TransitionGraph:
    def __init__(
        self, counts: Counts, actions: int, get_masks: Callable[[Array], Array], prior_pairs: float
    ) -> None:
        """`get_masks` maps node keys to masks. `prior_pairs` is for `stochastic_fraction`."""
        self.sums = counts.sums
        self._prior_pairs = prior_pairs
        first_edges, self.edge_pair = counts.group_by_pair()
        self.pair_ids = counts.keys[first_edges] >> NODE_BITS  # state * actions + action
        self.unknown_pair = len(self.pair_ids)
        self.visits = self.sum_by_pair(self.sums[N])
        self.states, self.pair_row = np.unique(self.pair_ids // actions, return_inverse=True)
        self.state_visits = np.bincount(self.pair_row, self.visits[:-1])

        keys = np.append(counts.keys & NODE_MASK, self.states << MASK_BITS)
        nodes, inverse = np.unique(keys, return_inverse=True)
        self.edge_node = inverse[: len(counts)]
        self.unmasked_node = inverse[len(counts) :]  # of each of `states`
        self.node_state = nodes >> MASK_BITS
        self.masks = get_masks(nodes)
        # A row is an index into `states`, or -1 for a state that was never left.
        row = np.searchsorted(self.states, self.node_state)
        self.node_row = np.where(self.states.take(row, mode="clip") == self.node_state, row, -1)
        self.row_pairs = np.full((len(self.states) + 1, actions), -1)
        self.row_pairs[self.pair_row, self.pair_ids % actions] = np.arange(self.unknown_pair)
        self.node_pairs = np.where(self.masks, self.row_pairs[self.node_row], -1)

    def sum_by_pair(self, edge_values: Array) -> Array:
        return np.bincount(self.edge_pair, edge_values, self.unknown_pair + 1)

    @cached_property
    def is_stochastic(self) -> Array:
        """For each pair, whether it has had more than one next state or reward."""
        count, sums, squares = (self.sum_by_pair(self.sums[row]) for row in (N, R, RR))
        has_branches = self.sum_by_pair(np.ones(len(self.edge_pair))) > 1
        return np.asarray(has_branches | (squares * count > sums**2 * (1 + 1e-9)))

    @cached_property
    def stochastic_fraction(self) -> float:
        """The probability that another visit of a pair differs, judging by the repeated pairs."""
        is_repeated = self.visits > 1.5  # counts are fractional after a change
        stochastic_count = (is_repeated & self.is_stochastic).sum() + self._prior_pairs
        return float(stochastic_count / (is_repeated.sum() + self._prior_pairs))

    def compute_target_variance(self, rho: float, node_values: Array) -> Array:
        """Return each pair's variance of reward - rho * duration + value(next)."""
        sums = self.sums
        next_value = node_values[self.edge_node]
        net = sums[R] - rho * sums[D]
        squares = sums[RR] - 2 * rho * sums[RD] + rho**2 * sums[DD]
        squares += next_value * (2 * net + next_value * sums[N])
        visits = np.maximum(self.visits, 1e-12)
        mean = self.sum_by_pair(net + next_value * sums[N]) / visits
        return np.asarray(np.maximum(self.sum_by_pair(squares) / visits - mean**2, 0))

    def find_available_pairs(self) -> Array:
        """Return states x actions: the pairs that were tried, or allowed on some arrival."""
        arrivals = np.unique(self.edge_node)
        allowed = np.zeros(self.row_pairs.shape, bool)
        np.logical_or.at(allowed, self.node_row[arrivals], self.masks[arrivals])
        allowed |= ~allowed.any(axis=1, keepdims=True) | (self.row_pairs >= 0)
        return allowed[:-1]

    def find_ancestors(self, row: int) -> Array:
        """Return which `states` have a path to `row`, or to a state that was never left."""
        sink = len(self.states)  # it stands for all of those, and the search runs backward from it
        arrivals = np.where(self.node_row < 0, sink, self.node_row)[self.edge_node]
        ends = np.append(arrivals, sink), np.append(self.pair_row[self.edge_pair], row)
        backward = csr_array((np.ones(len(ends[0]), bool), ends), shape=(sink + 1, sink + 1))
        is_reached = np.zeros(sink + 1, bool)
        is_reached[breadth_first_order(backward, sink, return_predecessors=False)] = True
        return is_reached[:-1]
