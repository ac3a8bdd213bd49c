"""Term selection as in multivariate adaptive regression splines (MARS; Friedman, 1991).

The forward pass adds one significant term at a time, and the backward pass prunes. So an irrelevant
input is in no term, and a weak effect that holds everywhere is estimated from all rows.
"""

from collections.abc import Set

import numpy as np

from rhostream_agents.model_based.models.splines import (
    CandidateFactors,
    Shape,
    Spline,
    Term,
    compute_term,
)
from rhostream_agents.transitions import Array

TOLERANCE = 1e-6  # the share of the variance that may remain in an exact fit


def fit_spline(
    candidates: CandidateFactors, target: Array, is_used: Array, excluded: Set[int] = frozenset()
) -> Spline:
    """Fit `target` on the rows where `is_used`, without the `excluded` inputs."""
    search = _TermSearch(candidates, target, is_used, excluded)
    rejection_count = 0
    while search.can_grow and rejection_count < candidates.config.max_rejections:
        if (is_accepted := search.try_best_term()) is None:
            break
        rejection_count += not is_accepted
    return search.prune_terms()


class _TermSearch:
    """Tracks each candidate's product with the residual, and its norm orthogonal to the basis."""

    def __init__(
        self, candidates: CandidateFactors, target: Array, is_used: Array, excluded: Set[int]
    ) -> None:
        self._candidates = candidates
        self._config = config = candidates.config
        self._target = target
        self._is_used = is_used
        usable = [factor for factor in candidates.factors if factor.input not in excluded]
        # Added one by one, a sum of many inputs would be fitted with products and knots instead.
        lines = [(factor,) for factor in usable if factor.shape is Shape.LINE]
        lines = lines if config.min_rows_per_line * len(lines) <= is_used.sum() else []
        self._terms: list[Term] = []
        self._basis = np.empty((len(target), 1 + len(lines) + config.max_added_terms), order="F")
        self._residual = (target - target[is_used].mean()) * is_used
        self._min_error = TOLERANCE * (self._residual @ self._residual) + 1e-24 * (target @ target)
        for term in [(), *lines]:
            if (column := self._orthonormalize_term(term)) is not None:
                self._add_term(term, column)

        inputs = [candidates.inputs[factor.input] for factor in candidates.factors]
        shapes = np.array([factor.shape for factor in candidates.factors])
        thresholds = np.where(shapes == Shape.LINE, config.line_threshold, config.knot_threshold)
        self._thresholds = thresholds + [x.penalty for x in inputs]
        self._thresholds[np.isin(candidates.factor_inputs, list(excluded))] = np.inf
        is_numeric = np.array([len(x.shapes) > 1 and not x.is_parent for x in inputs])
        self._is_spike = is_numeric & (shapes == Shape.EQUALS)
        self._is_additive = np.array([x.is_additive for x in inputs])
        self._parents: list[Term] = []
        self._parent_columns: list[Array] = []  # these four have an entry for each parent
        self._norms: list[Array] = []  # squared
        self._orthogonal_norms: list[Array] = []
        self._products: list[Array] = []
        self._levels = [
            f for f in usable if candidates.inputs[f.input].is_parent and f.shape is Shape.EQUALS
        ]
        if self.can_grow:
            self._add_parents([(), *((level,) for level in self._levels)])
            self._add_parents(self.prune_terms().terms)

    @property
    def can_grow(self) -> bool:
        has_room = len(self._terms) < min(self._basis.shape[1], self._is_used.sum() - 2)
        return bool(has_room and self._residual @ self._residual > self._min_error)

    def _orthonormalize_term(self, term: Term) -> Array | None:
        """Return the column of `term` after Gram-Schmidt, or None if the basis spans it."""
        column = compute_term(term, self._candidates.columns) * self._is_used
        basis = self._basis[:, : len(self._terms)]
        norm = np.linalg.norm(column)
        for _ in range(2):  # one pass leaves rounding errors that grow
            column -= basis @ (column @ basis)
        return column / rest if (rest := np.linalg.norm(column)) > 1e-5 * norm else None

    def _add_term(self, term: Term, column: Array) -> None:
        self._basis[:, len(self._terms)] = column
        self._residual = self._residual - (column @ self._residual) * column
        self._terms.append(term)

    def _add_parents(self, terms: list[Term]) -> None:
        candidates = self._candidates
        for term in terms:
            is_additive = any(candidates.inputs[factor.input].is_additive for factor in term)
            if is_additive or term in self._parents or len(term) == self._config.max_degree:
                continue
            column = compute_term(term, candidates.columns) * self._is_used
            others = np.column_stack([self._residual, self._basis[:, : len(self._terms)]])
            products = candidates.multiply_factors(others * column[:, None])
            norms = candidates.multiply_squares(column**2)
            self._parents.append(term)
            self._parent_columns.append(column)
            self._norms.append(abs(norms))
            norms = norms - (products[:, 1:] ** 2).sum(axis=1)
            self._orthogonal_norms.append(np.where(self._is_additive & bool(term), 0, norms))
            self._products.append(products[:, 0].copy())

    def try_best_term(self) -> bool | None:
        """Return whether the best candidate was accepted, or None if none passes its threshold."""
        candidates, config = self._candidates, self._config
        norms, products = np.array(self._orthogonal_norms), np.array(self._products)
        is_independent = norms > 1e-7 * np.array(self._norms) + 1e-200
        gain = np.where(is_independent, products**2 / np.where(is_independent, norms, 1), 0)
        remaining = np.maximum(1 - gain / (self._residual @ self._residual), TOLERANCE)
        degrees = np.array([[len(parent)] for parent in self._parents])
        thresholds = self._thresholds + config.degree_penalty * degrees
        surplus = -(self._is_used.sum() - len(self._terms) - 1) * np.log(remaining) - thresholds
        if surplus.max() <= 0:
            return None
        parent, factor = best = self._select_candidate(gain, surplus)
        term = (*self._parents[parent], candidates.factors[factor])
        column = self._orthonormalize_term(term)
        if column is None or not self._is_significant(term, column, thresholds[best]):
            self._orthogonal_norms[parent][candidates.factor_inputs == term[-1].input] = 0
            return False
        overlaps = candidates.multiply_factors(
            np.column_stack(self._parent_columns) * column[:, None]
        ).T
        self._orthogonal_norms = list(norms - overlaps**2)
        self._products = list(products - (column @ self._residual) * overlaps)
        self._add_term(term, column)
        self._add_parents([term])
        # An action may matter only where two conditions meet, and hardly show under one alone.
        is_main_effect = len(term) == 1 and not candidates.inputs[term[0].input].is_parent
        if is_main_effect and len(self._levels) <= config.max_three_way_actions:
            self._add_parents([(*term, level) for level in self._levels])
        return True

    def _select_candidate(self, gain: Array, surplus: Array) -> tuple[int, int]:
        """Return a parent and a factor. Simple terms are favored, since products are so many."""
        candidates, config = self._candidates, self._config
        weight = config.irregular_term_weight
        is_orphan = np.array([[parent not in self._terms] for parent in self._parents])
        ranks = np.where(is_orphan, surplus * weight - config.knot_threshold, surplus)
        ranks = np.where(surplus > 0, np.where(self._is_spike, ranks * weight, ranks), -np.inf)
        parent, factor = map(int, np.unravel_index(ranks.argmax(), ranks.shape))
        # An effect that was observed only under some conditions is first assumed to hold in all.
        has_action = any(candidates.inputs[f.input].is_parent for f in self._parents[parent])
        if config.prefers_main_effects and not has_action:
            inputs = candidates.factor_inputs
            is_eligible = (inputs == inputs[factor]) & (surplus[0] > 0)
            main = int(np.where(is_eligible, ranks[0], -np.inf).argmax())
            if is_eligible[main] and gain[0, main] > gain[parent, factor] / 2:
                return 0, main
        return parent, factor

    def _is_significant(self, term: Term, column: Array, threshold: float) -> bool:
        """Test the term's weight against a robust variance from leave-one-out residuals."""
        config = self._config
        weight = column @ self._residual
        residual = (self._residual - weight * column) / np.maximum(1 - column**2, 1e-3)
        variance = self._compute_robust_variance(column * residual)
        if 1 / (column**4).sum() < config.min_support_rows:  # few rows may agree by accident
            variance = max(variance, config.low_support_variance * (residual**2).mean())
        is_slow = any(self._candidates.inputs[factor.input].is_slow for factor in term)
        if is_slow and weight**2 < config.obvious_fraction * (self._residual @ self._residual):
            sums = np.add.reduceat(residual, np.arange(0, len(residual), config.long_block_rows))
            variance *= max((sums @ sums) / max(residual @ residual, 1e-300), 1.0)
        return bool((column**2).max() <= config.max_leverage and weight**2 > threshold * variance)

    def _compute_robust_variance(self, influences: Array) -> Array:
        """Return the larger of the cluster-robust and White's variance of the influences' sum."""
        sums = np.add.reduceat(influences, np.arange(0, len(influences), self._config.block_rows))
        return np.asarray(np.maximum((sums**2).sum(axis=0), (influences**2).sum(axis=0)))

    def prune_terms(self) -> Spline:
        """Return the least-squares fit after backward elimination of insignificant terms."""
        inputs, threshold = self._candidates.columns, self._config.line_threshold
        columns = np.column_stack([compute_term(x, inputs)[self._is_used] for x in self._terms])
        norms = np.linalg.norm(columns, axis=0)
        columns /= norms
        target = self._target[self._is_used]
        gram, moments = columns.T @ columns, target @ columns
        active = list(range(len(self._terms)))
        while True:
            inverse = np.linalg.pinv(gram[np.ix_(active, active)], hermitian=True)
            weights, design = inverse @ moments[active], columns[:, active]
            errors = target - design @ weights
            noise = max(errors @ errors, self._min_error, 1e-300) / max(
                len(target) - len(active), 1
            )
            squared_t = (weights**2 / np.diag(inverse) / noise)[1:]
            if len(active) > 1 and squared_t.min() >= threshold:
                variances = self._compute_robust_variance(design @ inverse * errors[:, None])
                squared_t = (weights**2 / np.maximum(variances, 1e-300))[1:]
            if len(active) == 1 or squared_t.min() >= threshold:
                return Spline([self._terms[k] for k in active], weights / norms[active])
            del active[1 + int(squared_t.argmin())]
