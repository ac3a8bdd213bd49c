"""The policy to recommend from the counts, and an estimate of its gain without selection bias.

A plan's in-sample gain includes the noise that selected it. So, as in two-fold cross-validation, a
policy is also planned on each half of the steps and evaluated on the other. That errs low, since
half the steps make a worse policy.
"""

import math

import numpy as np

from rhostream_agents.model_based.config import ModelBasedConfig
from rhostream_agents.model_based.evaluation.gain import (
    GainEstimate,
    PolicyEvaluation,
    estimate_gain,
)
from rhostream_agents.model_based.evaluation.td_analysis import BellmanEquation, TdAnalysis
from rhostream_agents.model_based.evaluation.validation import (
    TOO_LITTLE_DATA,
    estimate_headroom,
    validate_model,
)
from rhostream_agents.model_based.models.counts import FOLD_D, FOLD_N, FOLD_R, D, N, R
from rhostream_agents.model_based.models.exogenous import ExogenousFactor
from rhostream_agents.model_based.models.tabular import TabularModel
from rhostream_agents.model_based.planning.policy_iteration import FiniteMdp, Solution
from rhostream_agents.model_based.planning.tabular import TabularPlan
from rhostream_agents.transitions import Array, Transitions
from rhostream_agents.uncertainty import MIN_VISITS

Z_95 = 1.96
SPLIT = "the task has split into parts that cannot reach each other"
SAMPLED_MASKS = "the masks are too many to count, so it rests on a sample of them"


class TabularEvaluator:
    """`plan` is the pessimistic plan, whose greedy policy is recommended."""

    def __init__(self, model: TabularModel, config: ModelBasedConfig) -> None:
        self._model = model
        self._config = config
        self._graph = graph = model.build_graph()
        self._sums = graph.sums[[N, R, D]]
        self._exogenous = model.find_exogenous_factor(graph)
        priors = config.tabular_evaluation
        mdp = self._build_mdp(self._sums, priors.prior_count, self._exogenous)
        greedy = mdp.iterate_policy(0.0, mdp.reward)
        self._reward = mdp.reward
        self._variance = self._estimate_variance(greedy)
        # The prior count may end an accidental loop, but must not be a free exit from a bad state.
        is_promising = mdp.compute_next_values(greedy.node_values) > 0
        self._prior_counts = np.where(
            is_promising, priors.promising_prior_count, priors.prior_count
        )
        pessimistic = self._plan_pessimistically(self._sums, greedy.q)
        self._q = pessimistic.q
        self._in_sample = self._evaluate_policy(self._sums, pessimistic.policy)
        errors = np.sqrt(self._variance / np.maximum(graph.visits, 1))
        self.plan = TabularPlan(
            graph.pair_ids, graph.visits, self._in_sample.q, self._q, np.zeros(0), 0.0, errors
        )

    def evaluate_plan(self, recent: Transitions | None = None) -> PolicyEvaluation:
        """Estimate the gain on the model, and validate the model on `recent` transitions."""
        model, config = self._model, self._config
        evaluation = self._evaluate_on_model()
        if recent is not None and (model.horizon or len(recent) >= config.evaluation.min_rows):
            evaluation = self._validate_on(recent, evaluation)
        if model.sampled_mask_fraction > config.tabular_evaluation.max_undersampled_fraction:
            caveat = evaluation.caveat if evaluation.is_split else SAMPLED_MASKS
            return evaluation.with_gain(
                GainEstimate(evaluation.rho, None, caveat), 0, config.evaluation
            )
        return evaluation

    def _build_mdp(
        self, sums: Array, prior_count: Array | float, exogenous: ExogenousFactor | None = None
    ) -> FiniteMdp:
        return FiniteMdp(self._graph, sums, prior_count, self._config.policy_iteration, exogenous)

    def _plan_pessimistically(self, sums: Array, guess: Array) -> Solution:
        mdp = self._build_mdp(sums, self._prior_counts, self._exogenous)
        errors = np.sqrt(self._variance / np.maximum(mdp.sample_counts, 0.25))
        errors[-1] = 0
        return mdp.iterate_policy(-self._config.tabular_evaluation.pessimism * errors, guess)

    def _evaluate_policy(self, sums: Array, policy: Array) -> Solution:
        mdp = self._build_mdp(sums, self._config.tabular_evaluation.prior_count)
        max_sweeps = mdp.config.max_improvements * mdp.config.sweep_count
        return mdp.evaluate_policy(mdp.reward, policy, self._q, max_sweeps)

    def _estimate_variance(self, solution: Solution) -> Array:
        """Return each pair's target variance, shrunk toward the pooled variance."""
        variance = self._graph.compute_target_variance(solution.rho, solution.node_values)
        visits = self._graph.visits
        pooled = variance @ visits / max(np.maximum(visits - 1, 0).sum(), 1)
        return np.asarray((visits * variance + 2 * pooled) / (visits + 1))

    def _cross_validate(self) -> float:
        graph, config = self._graph, self._config.tabular_evaluation
        first = graph.sums[[FOLD_N, FOLD_R, FOLD_D]]
        second = (self._sums - first) * (self._sums[0] - first[0] > 1e-9)
        # The other fold leaks in where one has no sample; fully, for deterministic pairs.
        weight = (1 - graph.stochastic_fraction) ** config.fold_leak_exponent
        leak = np.where(graph.is_stochastic, 0, weight)[graph.edge_pair] + config.min_fold_leak
        rho = 0.0
        for train, test in ((first, second), (second, first)):
            policy = self._plan_pessimistically(train + leak * test, self._reward).policy
            rho += self._evaluate_policy(test + leak * train, policy).rho / 2
        return rho

    def _compute_margin(self, frequencies: Array) -> float | None:
        """Return half the 95% interval, by the delta method; None where the data cannot tell."""
        graph, config, solution = self._graph, self._config.tabular_evaluation, self._in_sample
        pairs = solution.chain.pairs
        visits = np.maximum(graph.visits[pairs], 1)
        scale = np.where(graph.is_stochastic[pairs], 1, math.sqrt(graph.stochastic_fraction))
        undersampled = frequencies[visits < MIN_VISITS * scale].sum()
        if solution.residual or undersampled > config.max_undersampled_fraction * frequencies.sum():
            return None
        # An outcome that n samples did not show may still have a probability of about 1 / n.
        unseen = (np.ptp(solution.q[pairs]) / 2 / visits) ** 2
        error = math.sqrt(
            frequencies**2 @ (self._estimate_variance(solution)[pairs] / visits + unseen)
        )
        prior_bias = frequencies @ (config.prior_count / visits * abs(solution.q[pairs]))
        return Z_95 * error + 2 * float(prior_bias) + 1e-12 * abs(solution.rho)

    def _evaluate_on_model(self) -> PolicyEvaluation:
        graph, config = self._graph, self._config.tabular_evaluation
        high, chain = self._in_sample.rho, self._in_sample.chain
        low = min(self._cross_validate(), high)
        rho = high - config.held_out_weight * (high - low)
        frequencies = chain.compute_frequencies()
        is_tried = chain.pairs < graph.unknown_pair
        is_split = False
        if is_tried.any():
            modal_row = graph.pair_row[chain.pairs[frequencies[is_tried].argmax()]]
            cut_off_steps = int(graph.state_visits[~graph.find_ancestors(modal_row)].sum())
            is_split = cut_off_steps >= config.min_split_steps
        offset = 0.0 if self._model.horizon else self._model.reward_offset
        gain = GainEstimate(
            offset + rho if is_tried.any() else None, None, SPLIT if is_split else TOO_LITTLE_DATA
        )
        if not is_split and (margin := self._compute_margin(frequencies)) is not None:
            interval = offset + min(low, rho) - margin, offset + high + margin
            gain = GainEstimate(gain.rho, interval, None)
        noise = math.sqrt(frequencies @ self._variance[chain.pairs] * frequencies.sum())
        is_real = graph.states < self._model.problem.features.row_count
        is_covered = (graph.visits[graph.row_pairs[:-1]] >= MIN_VISITS)[is_real]
        return PolicyEvaluation(
            in_sample_rho=offset + high if is_tried.any() else None,
            is_converged=False,
            is_split=is_split,
            coverage=float(is_covered.sum() / graph.find_available_pairs()[is_real].sum()),
            td_error=noise / float(frequencies.sum()),
            headroom=None,
            **gain._asdict(),
        ).with_gain(gain, noise, self._config.evaluation)

    def _validate_on(self, recent: Transitions, evaluation: PolicyEvaluation) -> PolicyEvaluation:
        problem, plan, config = self._model.problem, self.plan, self._config.evaluation
        is_episodic = self._model.horizon is not None
        rho = evaluation.in_sample_rho or 0.0
        restart_pair = np.searchsorted(plan.pairs, problem.features.row_count * problem.actions)
        terminal_value = plan.values.item(restart_pair) - rho * is_episodic
        equation = BellmanEquation(plan, rho * (not is_episodic), 1.0, terminal_value)
        td = TdAnalysis(problem, recent, equation, config)
        states = problem.features.encode(recent.state)[:, 0]
        errors = _compute_held_out_errors(td, states * problem.actions + recent.action)
        failures = validate_model(td, errors, lambda: states)
        evaluation.headroom = estimate_headroom(td, is_episodic, failures)
        if not (failures or is_episodic) or evaluation.is_split:
            return evaluation
        gain = estimate_gain(td, is_episodic, next(iter(failures), None))
        return evaluation.with_gain(gain, evaluation.td_error, config)


def _compute_held_out_errors(td: TdAnalysis, pairs: Array) -> Array:
    """Return each TD target, less the mean target of its pair in the other folds."""
    _, pair = np.unique(pairs, return_inverse=True)
    cell = pair * td.config.fold_count + td.folds
    total, count = (
        np.bincount(pair, x)[pair] - np.bincount(cell, x)[cell] for x in (td.target, None)
    )
    return np.where(count, td.target - total / np.maximum(count, 1), np.nan)
