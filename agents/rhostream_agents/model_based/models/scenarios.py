"""Scenario reduction: the residuals of each leaf, clustered into a few weighted means."""

import numpy as np

from rhostream_agents.model_based.config import RegressionModelConfig
from rhostream_agents.transitions import Array

MAX_LABEL_GROUPS = 100


class Scenarios:
    def __init__(
        self,
        residuals: Array,
        leaves: Array,
        units: Array,
        is_label: Array,
        config: RegressionModelConfig,
    ) -> None:
        """`residuals` is rows x fields, `leaves` is by row, and the others are by field."""
        self._counts = np.zeros(leaves.max() + 1, np.int64)
        means, probabilities = [], []
        for leaf in np.unique(leaves).tolist():
            clusters = _cluster_rows(residuals[leaves == leaf] / units, is_label, config)
            sizes = np.array([len(cluster) for cluster in clusters])
            self._counts[leaf] = len(clusters)
            means += [cluster.mean(axis=0) * units for cluster in clusters]
            probabilities.append(sizes / sizes.sum())
        self.residuals = np.array(means)
        self.probabilities = np.concatenate(probabilities)
        self.mean_count = float(self._counts[leaves].mean())

    def expand_leaves(self, leaves: Array) -> tuple[Array, Array]:
        """Return an index into `leaves` and a scenario index, for each scenario of each leaf."""
        counts = self._counts[leaves]
        query = np.repeat(np.arange(len(leaves)), counts)
        offsets = np.cumsum(self._counts)[leaves] - np.cumsum(counts)
        return query, np.arange(len(query)) + offsets[query]


def _cluster_rows(rows: Array, is_label: Array, config: RegressionModelConfig) -> list[Array]:
    """Group `rows` by their labels, and then bisect the cluster with the most variance."""
    clusters = [rows]
    if is_label.any():
        _, group, sizes = np.unique(
            rows[:, is_label], axis=0, return_inverse=True, return_counts=True
        )
        clusters = [rows[group == g] for g in np.argsort(-sizes, kind="stable")[:MAX_LABEL_GROUPS]]
    scatter = [cluster.var(axis=0) * len(cluster) for cluster in clusters]
    for _ in range(config.max_scenarios - 1):
        if np.sum(scatter, axis=0).max() <= config.max_lost_variance * len(rows):
            break
        widest, column = divmod(int(np.argmax(scatter)), len(is_label))
        cluster = clusters.pop(widest)
        del scatter[widest]
        is_above = cluster[:, column] > _find_otsu_threshold(cluster[:, column])
        for half in (cluster[is_above], cluster[~is_above]):
            clusters.append(half)
            scatter.append(half.var(axis=0) * len(half))
    return clusters


def _find_otsu_threshold(values: Array) -> float:
    """Return the threshold that minimizes the variance within the two sides."""
    ordered = np.sort(values)
    sizes = np.arange(1, len(values))
    sums = np.cumsum(ordered - ordered.mean())[:-1]
    gains = sums**2 / (sizes * (len(values) - sizes)) * (np.diff(ordered) > 0)
    return float(ordered[gains.argmax()])
