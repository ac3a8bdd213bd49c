"""The loss budget: the learner may act only while the total reward stays close to the baseline's.

The budget's `slack` is the loss allowed so far plus a lower bound on the learner's gain. It sets
the learner's share of the assignment periods, which action selection then assigns at random.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rhostream_agents.features.fields import Field
from rhostream_agents.safety.action_selection import Lease
from rhostream_agents.safety.block_statistics import BASELINE, LEARNER
from rhostream_agents.safety.experiment import (
    DELAYED_EFFECT_STEPS,
    MIN_LEARNER_STEPS,
    RECENT_STEPS,
    SIGNIFICANT_Z_SCORE,
    BlockSummary,
    SwitchbackExperiment,
)
from rhostream_agents.safety.lag_detector import LagDetector
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import ACTOR, BY_LEARNER, Transitions

MIN_BASELINE_STEPS = 64  # the sample size needed before the learner may act
MAX_STEPS_WITHOUT_BASELINE = 5000
LEASE_GROWTH_FACTOR = 4  # outstanding steps allowed for each reported step of the learner

TARGET_UTILIZATION = 0.75  # expected loss / allowed loss
MAX_UTILIZATION = 1.15  # exceeded with at most OVERRUN_PROBABILITY
OVERRUN_PROBABILITY = 0.04
# The budget must cover a recent gain turning into a loss of DELAYED_LOSS_FACTOR times that gain.
DELAYED_LOSS_FACTOR = 2.0
# The allowance of RESERVE_STEPS is reserved for a period's unrecovered cost of changing the state.
RESERVE_STEPS = 500

RISK_QUANTILE = 0.1  # the quantile of the effect that defines a pessimistic step
FULL_SHARE_STEPS = 40  # share = slack / (FULL_SHARE_STEPS * step_risk), up to `max_share`
MAX_SHARE = 0.9
UNDECIDED_SHARE = 0.5
CONFIDENT_SHARE = 0.95  # applies once a pessimistic step earns CONFIDENT_GAIN_RATIO of the gain
CONFIDENT_GAIN_RATIO = 0.7
# If the probability that the learner is better is below FUTILITY_PROBABILITY, its loss per step is
# limited to FUTILITY_SPENDING_RATIO times the allowance.
FUTILITY_PROBABILITY = 0.02
FUTILITY_SPENDING_RATIO = 1.2
# A low-allowance phase starts when recent / long-term allowance is below LOW_ALLOWANCE_RATIO, and
# ends LOW_ALLOWANCE_STEPS after the ratio has recovered.
LOW_ALLOWANCE_RATIO = 0.65
LOW_ALLOWANCE_STEPS = 5000
# The terms of the cap on the balance, in `_update_budget`.
MAX_BALANCE_ALLOWANCE_STEPS = 200_000
MAX_BALANCE_WORST_STEPS = 1000
MAX_BALANCE_GAIN_FRACTION = 0.5


class LossLimit(NamedTuple):
    """The allowed loss, and whether the budget decides which arm acts."""

    fraction: float  # relative to the baseline's absolute reward
    per_step: float
    is_enforced: bool
    is_episodic: bool | None = False  # None: once an episode has terminated

    def compute_allowance(self, baseline_reward: float) -> float:
        """Return the allowed loss for one step in which the baseline earns `baseline_reward`."""
        return self.per_step + self.fraction * abs(baseline_reward)


class BudgetState(Schema):
    """The budget as of the last closed block."""

    balance: float
    step_allowance: float = msgspec.field(name="allowance")
    step_risk: float = msgspec.field(name="risk")
    noise_std: float = msgspec.field(name="spread")  # per step
    max_share: float = msgspec.field(name="most_share")

    @classmethod
    def from_balance(cls, balance: float) -> BudgetState:
        return cls(balance, step_allowance=0.0, step_risk=0.0, noise_std=0.0, max_share=0.0)


class LossBudgetGuard(Schema):
    """The loss budget, and the experiment that measures the learner's gain for it."""

    has_baseline: bool = msgspec.field(name="engaged")  # whether any source has sent a baseline
    # Whether the learner acted in the last step that had a baseline.
    is_learner_acting: bool = msgspec.field(name="learner_acted")
    has_termination: bool | None = msgspec.field(name="terminated")  # None ignores terminations
    experiment: SwitchbackExperiment = msgspec.field(name="trial")
    total_reward: float = msgspec.field(name="earned")  # over all experiments
    baseline_reward: float = msgspec.field(name="of_the_rule")  # an estimated counterfactual
    # The gain from earlier experiments, minus the penalties for missing rewards.
    prior_gain: float = msgspec.field(name="gained_before")
    allowed_loss: float = msgspec.field(name="allowed")  # cumulative
    # The part of the balance that is neither the allowed loss nor this experiment's gain.
    carryover: float = msgspec.field(name="credit")
    budget: BudgetState = msgspec.field(name="outlook")
    lag_detector: LagDetector = msgspec.field(default_factory=LagDetector, name="lags")

    @classmethod
    def create_empty(cls, field_count: int) -> LossBudgetGuard:
        return cls(
            has_baseline=False,
            is_learner_acting=False,
            has_termination=False,
            experiment=SwitchbackExperiment.create_empty(field_count, is_episodic=False),
            total_reward=0.0,
            baseline_reward=0.0,
            prior_gain=0.0,
            allowed_loss=0.0,
            carryover=0.0,
            budget=BudgetState.from_balance(0.0),
        )

    def restart_experiment(self, field_count: int, is_episodic: bool) -> None:
        """Start a new experiment, for another learner or task. The balance carries over."""
        balance = self.slack
        shock_loss = self.experiment.shock_loss
        self.prior_gain = self.cumulative_gain
        self.carryover = balance + shock_loss - TARGET_UTILIZATION * self.allowed_loss
        self.budget = BudgetState.from_balance(balance)
        self.experiment = SwitchbackExperiment.create_empty(field_count, is_episodic)
        self.experiment.shock_loss = shock_loss

    def add_rows(self, rows: Transitions, fields: Sequence[Field], limit: LossLimit) -> None:
        """Add the `rows` that had a baseline, and update the budget after each full block."""
        if not rows.has_flag(ACTOR):
            return
        self.has_baseline = True
        self.lag_detector.add_rows(rows, fields)
        self.is_learner_acting = bool(rows.flags[rows.flags & ACTOR != 0][-1] & BY_LEARNER)
        if not limit.is_enforced:  # the learner's steps were not randomly assigned
            rows = rows[rows.flags & BY_LEARNER == 0]
        start = 0
        while start < len(rows):
            is_episodic = bool(
                self.has_termination if limit.is_episodic is None else limit.is_episodic
            )
            if is_episodic != self.experiment.is_episodic:
                self.restart_experiment(len(fields), is_episodic)
            block_limits = self.experiment.block_limits
            start = self.experiment.accumulator.add_rows(rows, start, block_limits)
            if self.experiment.accumulator.is_full(block_limits):
                block = self.experiment.close_block(fields)
                if self.experiment.estimator.is_finite:
                    self._update_budget(block, limit)
                else:
                    self.restart_experiment(len(fields), is_episodic)

    def _update_budget(self, block: BlockSummary, limit: LossLimit) -> None:
        experiment = self.experiment
        estimator = experiment.estimator
        budget = self.budget
        total_gain, effect = estimator.total_gain, estimator.effect
        learner_steps = experiment.arms[LEARNER].step_count

        if self.has_termination is not None:
            self.has_termination = self.has_termination or block.has_termination
        self.total_reward += block.reward
        experiment_gain = total_gain.compute_quantile(0.5) if learner_steps else 0.0
        previous_baseline_reward = self.baseline_reward
        self.baseline_reward = self.total_reward - self.prior_gain - experiment_gain
        baseline_increase = abs(self.baseline_reward) - abs(previous_baseline_reward)
        self.allowed_loss += limit.fraction * baseline_increase
        self.allowed_loss += limit.per_step * block.step_count
        budget.step_allowance = limit.compute_allowance(experiment.baseline_mean_reward)
        budget.noise_std = estimator.baseline_noise_std

        gain_bound = min(
            total_gain.min_plausible_mean - (1 - TARGET_UTILIZATION) * self.allowed_loss,
            total_gain.compute_quantile(OVERRUN_PROBABILITY)
            + (MAX_UTILIZATION - 1) * self.allowed_loss,
        )
        gain_bound -= min(RESERVE_STEPS * budget.step_allowance, self.allowed_loss / 2)
        delayed_risk = (1 + DELAYED_LOSS_FACTOR) * max(experiment.step_gain, 0)
        if delayed_risk and experiment.steps_since_min_sample > DELAYED_EFFECT_STEPS:
            # By now the data may have ruled out part of the delayed loss.
            min_effect = estimator.long_lag_effect.compute_quantile(OVERRUN_PROBABILITY)
            delayed_risk = min(delayed_risk, max(experiment.step_gain - min_effect, 0))
        stored_value = max(experiment.stored_value, 0)
        gain_bound -= delayed_risk * experiment.recent_learner_steps + stored_value
        max_balance = max(
            MAX_BALANCE_ALLOWANCE_STEPS * budget.step_allowance,
            MAX_BALANCE_WORST_STEPS * self._max_step_loss,
        )
        max_balance += MAX_BALANCE_GAIN_FRACTION * max(self.cumulative_gain, 0)
        self.carryover = min(self.carryover, max_balance - self.allowed_loss - gain_bound)
        # Subtract the decaying `shock_loss`, because a shock may invalidate the estimates.
        budget.balance = self.carryover + self.allowed_loss + gain_bound - experiment.shock_loss
        pessimistic_effect = min(effect.min_plausible_mean, effect.compute_quantile(RISK_QUANTILE))
        delayed_loss = delayed_risk - experiment.step_gain if delayed_risk else 0
        budget.step_risk = max(-pessimistic_effect, delayed_loss, 0)

        improvement_probability = 1 - effect.compute_cdf(0.0)
        budget.max_share = min(max(improvement_probability, UNDECIDED_SHARE), MAX_SHARE)
        if pessimistic_effect > CONFIDENT_GAIN_RATIO * experiment.step_gain > 0:
            budget.max_share = CONFIDENT_SHARE
        if improvement_probability < FUTILITY_PROBABILITY and learner_steps > MIN_LEARNER_STEPS:
            # Limit the share, so that a worse learner does not spend earlier gains.
            share_limit = FUTILITY_SPENDING_RATIO * budget.step_allowance / -experiment.step_gain
            budget.max_share = min(budget.max_share, share_limit)
        # Suspend an unproven learner while the allowance is low: one bad step could exhaust it.
        if (
            self._detect_low_allowance(limit)
            and total_gain.compute_quantile(OVERRUN_PROBABILITY) < 0
        ):
            budget.max_share = 0.0

    def _detect_low_allowance(self, limit: LossLimit) -> bool:
        """Start or extend a low-allowance phase if needed, and return whether one is active."""
        experiment = self.experiment
        estimator = experiment.estimator
        sums = experiment.arms[BASELINE].sums
        margin = SIGNIFICANT_Z_SCORE * estimator.baseline_noise_std / math.sqrt(2 * RECENT_STEPS)
        recent_allowance = limit.compute_allowance(abs(experiment.baseline_mean_reward) + margin)
        long_term_allowance = limit.compute_allowance(sums.reward / max(sums.step_count, 1))
        if recent_allowance < LOW_ALLOWANCE_RATIO * long_term_allowance:
            experiment.low_allowance_end = estimator.step_count + LOW_ALLOWANCE_STEPS
        return estimator.step_count < experiment.low_allowance_end

    @property
    def cumulative_gain(self) -> float:
        """The total reward minus the estimate of the baseline's."""
        return self.total_reward - self.baseline_reward

    @property
    def reported_gain(self) -> float:
        """The cumulative gain, or at most 0 if the learner may have depleted unobserved state."""
        gain = self.cumulative_gain
        return gain if self.lag_detector.lagged_field is None else min(gain, 0.0)

    @property
    def _max_step_loss(self) -> float:
        worst_loss = self.experiment.baseline_mean_reward - self.experiment.min_reward
        return max(worst_loss, self.budget.step_allowance)

    @property
    def missing_reward_penalty(self) -> float:
        """The loss charged for a step whose reward is missing.

        Failures report nothing, so the step may be worse than any observed. It counts as earning 0,
        or as costing twice the highest cost.
        """
        min_reward = self.experiment.min_reward
        return self._max_step_loss + abs(min_reward) if math.isfinite(min_reward) else 0.0

    def charge_missing_rewards(self, step_count: int, limit: LossLimit) -> None:
        """Charge for learner steps whose rewards are missing, as the learner may be the cause."""
        if limit.is_enforced and step_count:
            amount = step_count * self.missing_reward_penalty
            self.experiment.missing_reward_count += step_count
            self.prior_gain -= amount
            self.total_reward -= amount
            self.carryover -= amount
            self.budget.balance -= amount

    @property
    def slack(self) -> float:
        """The balance, minus the open block's pessimistic loss or its observed loss if larger."""
        experiment = self.experiment
        budget = self.budget
        sums = experiment.extract_sums(experiment.accumulator.sums[LEARNER])
        shortfall = sums.time * (experiment.baseline_sums.reward_rate or 0.0) - sums.reward
        noise_margin = SIGNIFICANT_Z_SCORE * budget.noise_std * math.sqrt(sums.step_count)
        return budget.balance - max(sums.step_count * budget.step_risk, shortfall - noise_margin)

    @property
    def lease(self) -> Lease:
        """The steps and the share that the learner may have, over all sources together."""
        if self.lag_detector.lagged_field is not None:
            return Lease()
        slack = self.slack
        baseline, learner = self.experiment.arms
        if (
            slack <= 0
            or baseline.step_count < MIN_BASELINE_STEPS
            or self.experiment.steps_since_baseline >= MAX_STEPS_WITHOUT_BASELINE
            or self.experiment.has_anomalous_reward
        ):
            return Lease()
        budget = self.budget
        share = min(slack / (FULL_SHARE_STEPS * budget.step_risk or 1e-300), budget.max_share)
        # Limit the lease by the learner's step count, since its worst case is initially unknown.
        step_count = min(
            slack / (self.missing_reward_penalty or 1e-300),
            1 + LEASE_GROWTH_FACTOR * learner.step_count,
        )
        return Lease(max(int(step_count), 1), share)
