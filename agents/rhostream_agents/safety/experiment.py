"""The switchback experiment that compares the learner with the baseline, block by block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rhostream_agents.features.fields import Field
from rhostream_agents.safety.block_statistics import (
    BASELINE,
    EPISODE_ENDS,
    EXPOSURE,
    FIELD_CHANGES,
    LEARNER,
    PAUSE_REWARD,
    PAUSE_TIME,
    PAUSES,
    REWARD,
    SQUARED_REWARD,
    STEPS,
    TERMINATIONS,
    TIME,
    BlockAccumulator,
    BlockLimits,
)
from rhostream_agents.safety.effect_estimator import EffectEstimator
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

# Between these bounds, a block's length is half the square root of the step count.
MIN_BLOCK_STEPS = 16
MAX_BLOCK_STEPS = 4096
MIN_LEARNER_STEPS = 30  # the sample size needed to report the learner's effect

# Time constants of exponential decay, in steps.
DELAYED_EFFECT_STEPS = 1000  # for learner steps that may still cause a delayed loss
STORED_VALUE_STEPS = 200  # for the value that the learner has stored in the state
RECENT_STEPS = 1000  # for the recent reward statistics
LONG_TERM_STEPS = 10_000  # for each arm's sums
MIN_REWARD_STEPS = 50_000  # for the long-term minimum reward
SHOCK_STEPS = 5000  # for shocks, and the recent minimum reward

ANOMALY_FACTOR = 1.3
PAUSE_DURATION_FACTOR = 30.0
SIGNIFICANT_Z_SCORE = 3.0


class DecayingSums(Schema):
    """Sums over steps, with exponential forgetting."""

    step_count: float = msgspec.field(name="steps")
    time: float
    reward: float

    @classmethod
    def create_empty(cls) -> DecayingSums:
        return cls(0.0, 0.0, 0.0)

    def add_sums(self, other: DecayingSums, time_constant: float) -> None:
        decay = math.exp(-other.step_count / time_constant)
        self.step_count = self.step_count * decay + other.step_count
        self.time = self.time * decay + other.time
        self.reward = self.reward * decay + other.reward

    @property
    def reward_rate(self) -> float | None:
        return self.reward / self.time if self.time else None

    @property
    def mean_duration(self) -> float:
        return self.time / self.step_count if self.step_count else 0.0


class ArmStatistics(Schema):
    step_count: int = msgspec.field(name="steps")
    pause_count: int = msgspec.field(name="pauses")
    sums: DecayingSums = msgspec.field(name="usual")


class BlockSummary(NamedTuple):
    """The totals of a closed block, over both arms."""

    step_count: int
    reward: float
    has_termination: bool


class SwitchbackExperiment(Schema):
    """Each arm's statistics, and the effect estimator that closed blocks update."""

    is_episodic: bool = msgspec.field(name="by_episode")  # whether time is counted in episodes
    accumulator: BlockAccumulator = msgspec.field(name="blocks")
    estimator: EffectEstimator = msgspec.field(name="comparison")
    covariate_fields: list[int] = msgspec.field(name="exogenous")  # field indices
    # These replace `covariate_fields` when the open block closes.
    pending_covariate_fields: list[int] = msgspec.field(name="proposed")
    arms: list[ArmStatistics]
    # All recent steps, minus the learner's gain.
    baseline_sums: DecayingSums = msgspec.field(name="rule_alone")
    step_gain: float = msgspec.field(name="gain")  # per learner step, as of the last block
    mean_squared_reward: float = msgspec.field(name="square")  # over recent steps
    # Both minima decay toward the baseline's mean reward.
    long_term_min_reward: float = msgspec.field(name="lowest_ever")
    recent_min_reward: float = msgspec.field(name="lowest_of_late")
    recent_learner_steps: float = msgspec.field(name="young")  # these may still cause a loss
    # The value credited to the learner for its recent state changes.
    stored_value: float = msgspec.field(name="unspent")
    shock_loss: float = msgspec.field(name="shocks")  # recent unpredicted reward decreases
    missing_reward_count: float = msgspec.field(name="lost")  # decays like the learner's sums
    # The steps since the learner reached MIN_LEARNER_STEPS.
    steps_since_min_sample: int = msgspec.field(name="since_a_try")
    steps_since_baseline: int = msgspec.field(name="since_baseline")
    low_allowance_end: int = msgspec.field(name="lean_until")  # a step count of the estimator

    @classmethod
    def create_empty(cls, field_count: int, is_episodic: bool) -> SwitchbackExperiment:
        accumulator = BlockAccumulator.create_empty(field_count)
        return cls(
            is_episodic=is_episodic,
            accumulator=accumulator,
            estimator=EffectEstimator.create_empty(accumulator.field_count),
            covariate_fields=[],
            pending_covariate_fields=[],
            arms=[ArmStatistics(0, 0, DecayingSums.create_empty()) for _ in (BASELINE, LEARNER)],
            baseline_sums=DecayingSums.create_empty(),
            step_gain=0.0,
            mean_squared_reward=0.0,
            long_term_min_reward=math.inf,
            recent_min_reward=math.inf,
            recent_learner_steps=0.0,
            stored_value=0.0,
            shock_loss=0.0,
            missing_reward_count=0.0,
            steps_since_min_sample=0,
            steps_since_baseline=0,
            low_allowance_end=0,
        )

    @property
    def block_limits(self) -> BlockLimits:
        """The open block's limits. The learner's limit starts at one step, and doubles."""
        duration = 0.0 if self.is_episodic else self.arms[BASELINE].sums.mean_duration
        length = math.isqrt(self.estimator.step_count) // 2
        return BlockLimits(
            max_steps=min(max(length, MIN_BLOCK_STEPS), MAX_BLOCK_STEPS),
            max_learner_steps=1 + self.arms[LEARNER].step_count,
            pause_threshold=PAUSE_DURATION_FACTOR * duration or math.inf,
        )

    @property
    def baseline_mean_reward(self) -> float:
        """The recent mean reward of one step under the baseline."""
        sums = self.baseline_sums
        return sums.reward / sums.step_count if sums.step_count else 0.0

    @property
    def min_reward(self) -> float:
        """The long-term minimum reward, including the open block."""
        return min(self.long_term_min_reward, *self.accumulator.min_rewards.tolist())

    @property
    def has_anomalous_reward(self) -> bool:
        """Whether the learner has a reward far below the recent minimum in the open block.

        The learner may have driven the system into a state that the estimator has no data on.
        """
        mean = self.baseline_mean_reward
        threshold = mean - ANOMALY_FACTOR * (mean - self.recent_min_reward)
        return bool(self.accumulator.min_rewards[LEARNER] < threshold)

    def extract_sums(self, row: Array) -> DecayingSums:
        """Return the steps, time and reward in `row`, which has the columns of an arm's sums."""
        time = row.item(EPISODE_ENDS if self.is_episodic else TIME)
        return DecayingSums(row.item(STEPS), time, row.item(REWARD))

    def close_block(self, fields: Sequence[Field]) -> BlockSummary:
        self.long_term_min_reward = self.min_reward
        self.recent_min_reward = min(self.recent_min_reward, *self.accumulator.min_rewards.tolist())
        arm_sums = self.accumulator.pop_sums()
        self._attribute_pauses(arm_sums)
        total = self.extract_sums(arm_sums.sum(axis=0))
        learner_steps = arm_sums.item(LEARNER, STEPS)
        has_termination = bool(arm_sums[:, TERMINATIONS].any())
        summary = BlockSummary(int(total.step_count), total.reward, has_termination)
        if step_count := summary.step_count:
            self._update_estimator(arm_sums, step_count)
            total.reward -= self.step_gain * learner_steps
            self.baseline_sums.add_sums(total, RECENT_STEPS)
            field_changes = arm_sums[LEARNER, FIELD_CHANGES:][: self.accumulator.field_count]
            new_value = self.estimator.compute_stored_value(field_changes)
            self.stored_value *= math.exp(-step_count / STORED_VALUE_STEPS)
            self.stored_value += new_value
            self.recent_learner_steps *= math.exp(-step_count / DELAYED_EFFECT_STEPS)
            self.recent_learner_steps += learner_steps
            self.missing_reward_count *= math.exp(-learner_steps / LONG_TERM_STEPS)
            mean = self.baseline_mean_reward
            self.long_term_min_reward += (
                (mean - self.long_term_min_reward) * step_count / MIN_REWARD_STEPS
            )
            self.recent_min_reward += (mean - self.recent_min_reward) * step_count / SHOCK_STEPS
            self.steps_since_min_sample += step_count * (
                self.arms[LEARNER].step_count >= MIN_LEARNER_STEPS
            )
            is_learner_only = learner_steps == step_count
            self.steps_since_baseline = (
                self.steps_since_baseline + step_count if is_learner_only else 0
            )
        if self.pending_covariate_fields != self.covariate_fields:
            self.covariate_fields = self.pending_covariate_fields
            term_count = self.accumulator.set_covariates(fields, self.covariate_fields)
            self.estimator.replace_covariates(self.accumulator.field_count, term_count)
        return summary

    def _attribute_pauses(self, arm_sums: Array) -> None:
        """Count the learner's pauses as steps, if it has significantly more than its share.

        Otherwise pauses are ignored, since idle periods do not depend on the arm.
        """
        baseline, learner = self.arms
        for arm, row in zip(self.arms, arm_sums, strict=True):
            arm.pause_count += int(row[PAUSES])
        # All sources of a fleet pause at once, so the recent share matters too.
        recent_share = self.recent_learner_steps / min(
            max(self.estimator.step_count, 1), DELAYED_EFFECT_STEPS
        )
        share = max(
            learner.step_count / max(baseline.step_count + learner.step_count, 1), recent_share
        )
        expected_pauses = share * (baseline.pause_count + learner.pause_count)
        threshold = expected_pauses + SIGNIFICANT_Z_SCORE * math.sqrt(expected_pauses) + 1
        if learner.pause_count > threshold:
            pause_sums = arm_sums[LEARNER, [PAUSES, PAUSE_TIME, PAUSE_REWARD]]
            arm_sums[LEARNER, [STEPS, TIME, REWARD]] += pause_sums

    def _update_estimator(self, arm_sums: Array, step_count: int) -> None:
        estimator = self.estimator
        mean_square = float(arm_sums[:, SQUARED_REWARD].sum()) / step_count
        step_size = min(step_count / min(estimator.step_count + 1, RECENT_STEPS), 1)
        self.mean_squared_reward += (mean_square - self.mean_squared_reward) * step_size
        reward_scale = max(abs(self.baseline_mean_reward), math.sqrt(self.mean_squared_reward) / 2)
        estimator.advance_time(step_count, reward_scale, self.accumulator.regressor_scales)
        self.shock_loss *= math.exp(-step_count / SHOCK_STEPS)
        for arm_index, (arm, row) in enumerate(zip(self.arms, arm_sums, strict=True)):
            if not (sums := self.extract_sums(row)).step_count:
                continue
            arm.sums.add_sums(sums, LONG_TERM_STEPS)
            arm.step_count += int(sums.step_count)
            mean = sums.reward / sums.step_count
            variance = row.item(SQUARED_REWARD) / sums.step_count - mean**2
            # Time beyond the baseline's mean duration is charged at the baseline's reward rate.
            excess_time = sums.time - sums.step_count * self.arms[BASELINE].sums.mean_duration
            reward_rate = self.baseline_sums.reward_rate or sums.reward_rate or 0.0
            reward = sums.reward - excess_time * reward_rate
            self.shock_loss += estimator.observe_block(
                arm_index, sums.step_count, reward, row[EXPOSURE:], variance
            )
        self.step_gain = estimator.effect.compute_quantile(0.5)
