"""A multi-output classification tree, split best-first by a likelihood-ratio test (G-test)."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from rhostream_agents.jit import jit_nogil
from rhostream_agents.model_based.models.splines import Columns
from rhostream_agents.transitions import Array

MAX_LEAVES = 128
MAX_CLASSES = 16  # of one output
LEAF = -1


class DecisionTree(NamedTuple):
    """Arrays with an entry for each node. Above its threshold, a row goes to `child` + 1."""

    input: Array  # or LEAF
    threshold: Array
    child: Array

    def find_leaves(self, columns: Columns) -> Array:
        leaves = np.zeros(len(columns[0]), np.int64)
        if len(self.input) > 1:
            table = np.column_stack(np.broadcast_arrays(*columns)).astype(float, copy=False)
            _descend_tree(self.input, self.threshold, self.child, table, leaves)
        return leaves

    @property
    def inputs(self) -> set[int]:
        return set(self.input.tolist()) - {LEAF}


class ProbabilityTree(NamedTuple):
    tree: DecisionTree
    probability: Array  # by leaf

    @classmethod
    def from_events(cls, columns: Columns, has_occurred: Array) -> ProbabilityTree:
        tree = fit_tree(
            dict(enumerate(columns)) if has_occurred.any() else {}, has_occurred[:, None]
        )
        leaf = tree.find_leaves(columns)
        events, rows = (np.bincount(leaf, x, len(tree.input)) for x in (has_occurred, None))
        return cls(tree, events / np.maximum(rows, 1))

    def predict_probabilities(self, columns: Columns) -> Array:
        return np.asarray(self.probability[self.tree.find_leaves(columns)])


class _Split(NamedTuple):
    negative_gain: float
    node: int
    input: int
    threshold: float


def encode_classes(labels: Array) -> Array:
    """Return rows x outputs: the digits of integer `labels` in base `MAX_CLASSES`."""
    digit_count = max(1, math.ceil(math.log(labels.max() + 1, MAX_CLASSES)))
    return np.asarray(labels[:, None] // MAX_CLASSES ** np.arange(digit_count) % MAX_CLASSES)


def fit_tree(
    inputs: dict[int, Array],
    classes: Array,
    min_leaf_rows: int = 1,
    output_limits: Mapping[int, int] = frozendict(),
    penalties: Mapping[int, float] = frozendict(),
) -> DecisionTree:
    """Fit `classes`, which is rows x outputs.

    An input in `output_limits` is split only for the sake of that many leading outputs. An input in
    `penalties` needs a likelihood ratio that is higher by that much.
    """
    row_count, output_count = classes.shape
    classes = np.ascontiguousarray(classes, np.int8)
    inputs = {index: np.ascontiguousarray(x) for index, x in inputs.items()}
    n_log_n = xlogy(np.arange(row_count + 1), np.arange(row_count + 1))
    # A likelihood ratio is about chi-squared; this is its tail, for the best of so many splits.
    search_penalty = np.log(row_count * max(len(inputs), 1) * max(output_count, 1)) + 2
    # For each leaf and input, the leaf's rows sorted by that input.
    orders = {0: {index: np.argsort(x, kind="stable") for index, x in inputs.items()}}
    nodes: list[tuple[int, float, int]] = [(LEAF, 0.0, 0)]
    queue: list[_Split] = []

    def enqueue_split(node: int) -> None:
        splits = []
        for index, rows in orders[node].items():
            size = output_limits.get(index, output_count)
            penalty = search_penalty + penalties.get(index, 0.0)
            scratch = np.zeros((2, size, MAX_CLASSES), np.int64), np.zeros((2, size))
            gain, threshold = _find_best_split(
                inputs[index], rows, classes, min_leaf_rows, n_log_n, penalty, *scratch
            )
            splits += [_Split(-gain, node, index, threshold)] * (gain > 0)
        if splits:
            heapq.heappush(queue, min(splits))

    enqueue_split(0)
    while queue and len(orders) < MAX_LEAVES:
        split = heapq.heappop(queue)
        nodes[split.node] = split.input, split.threshold, len(nodes)
        parent = orders.pop(split.node)
        is_above = inputs[split.input] > split.threshold
        for side in (~is_above, is_above):
            orders[len(nodes)] = {index: rows[side[rows]] for index, rows in parent.items()}
            nodes.append((LEAF, 0.0, 0))
            enqueue_split(len(nodes) - 1)
    return DecisionTree(*map(np.array, zip(*nodes, strict=True)))


@jit_nogil
def _find_best_split(
    x: Array,
    rows: Array,
    classes: Array,
    min_rows: int,
    n_log_n: Array,
    penalty: float,
    counts: Array,
    scratch: Array,
) -> tuple[float, float]:
    """Return the gain above the critical value, and the threshold. The last two must be zeros."""
    left, right = counts[0], counts[1]
    change, critical = scratch[0], scratch[1]
    size, output_count = len(rows), len(change)
    for row in rows:
        for k in range(output_count):
            right[k, classes[row, k]] += 1
    for k in range(output_count):
        degrees = -1
        for count in right[k]:
            degrees += count > 0
        critical[k] = degrees + penalty + (degrees * penalty) ** 0.5
    best_gain = threshold = 0.0
    for left_size in range(1, size - min_rows + 1):
        row = rows[left_size - 1]
        gain = 0.0
        size_term = n_log_n[size] - n_log_n[left_size] - n_log_n[size - left_size]
        for k in range(output_count):
            c = classes[row, k]
            change[k] += n_log_n[left[k, c] + 1] - n_log_n[left[k, c]]
            change[k] += n_log_n[right[k, c] - 1] - n_log_n[right[k, c]]
            left[k, c] += 1
            right[k, c] -= 1
            gain += max(2 * (change[k] + size_term) - critical[k], 0.0)
        if gain > best_gain and left_size >= min_rows and x[row] < x[rows[left_size]]:
            best_gain, threshold = gain, (x[row] + x[rows[left_size]]) / 2
    return best_gain, threshold


@jit_nogil
def _descend_tree(
    column: Array, threshold: Array, child: Array, table: Array, leaves: Array
) -> None:
    for row in range(len(table)):
        node = 0
        while column[node] != LEAF:
            node = child[node] + (table[row, column[node]] > threshold[node])
        leaves[row] = node
