"""The reported advantage of the learner over the baseline, with its interval and verdict."""

from typing import NamedTuple

from scipy.special import ndtr

from rhostream_agents.safety.block_statistics import LEARNER
from rhostream_agents.safety.experiment import DELAYED_EFFECT_STEPS, MIN_LEARNER_STEPS
from rhostream_agents.safety.loss_budget import DELAYED_LOSS_FACTOR, LossBudgetGuard

TAIL_PROBABILITY = 0.025
# The interval's half-width in standard errors. At 1.96, continuous monitoring would soon show a
# false gain.
SEQUENTIAL_Z_SCORE = 3.0
# The relative error of a delayed effect, since the lag stages only approximate its time course.
LAG_MODEL_ERROR = 0.2
# The interval includes a delayed loss while `steps_since_min_sample` < CONFIRMATION_STEPS.
CONFIRMATION_STEPS = 2 * DELAYED_EFFECT_STEPS

VERDICT_BETTER = "better than your rule"
VERDICT_WORSE = "worse than your rule"
VERDICT_INCONCLUSIVE = "too early to tell"
VERDICT_NO_ALLOWANCE = f"{VERDICT_INCONCLUSIVE}: max_loss leaves the learner nothing to try with"
VERDICT_NO_EPISODE = (
    f"{VERDICT_INCONCLUSIVE}: it compares episodes, and none has ended under the learner"
)
VERDICT_ESTIMATED = "an estimate from its model, since it has not acted"
VERDICT_NO_ESTIMATE = "too early to tell: it has not acted, and its model gives no estimate"
VERDICT_NOT_COMPARED = "not compared, since the baseline gets no turns in this mode"
VERDICT_LAGGED = "not compared: {} responds to earlier actions, which the state does not show"


class Advantage(NamedTuple):
    """The learner's gain over the baseline. `value` and `interval` are in rho's unit."""

    verdict: str | None = None  # None without a baseline
    cumulative: float | None = None
    value: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def is_negative(self) -> bool:
        return self.interval is not None and self.interval[1] < 0


def estimate_advantage(guard: LossBudgetGuard) -> Advantage:
    """Return the advantage that the guard's experiment has measured."""
    experiment = guard.experiment
    estimator = experiment.estimator
    learner = experiment.arms[LEARNER]
    if learner.step_count < MIN_LEARNER_STEPS:
        has_no_budget = (
            estimator.step_count > DELAYED_EFFECT_STEPS
            and guard.allowed_loss + guard.carryover <= 0
        )
        verdict = VERDICT_NO_ALLOWANCE if has_no_budget else VERDICT_INCONCLUSIVE
        return Advantage(verdict, guard.cumulative_gain)
    if not learner.sums.time:
        return Advantage(VERDICT_NO_EPISODE, guard.cumulative_gain)
    effect = estimator.last_observed_effect
    standard_error = (effect.compute_quantile(ndtr(1)) - effect.compute_quantile(ndtr(-1))) / 2
    half_width = SEQUENTIAL_Z_SCORE * standard_error
    low = min(
        experiment.step_gain - half_width,
        effect.compute_quantile(TAIL_PROBABILITY),
        effect.min_plausible_mean,
    )
    high = max(experiment.step_gain + half_width, effect.compute_quantile(1 - TAIL_PROBABILITY))
    lag_margin = LAG_MODEL_ERROR * abs(estimator.delayed_effect)
    low, high = low - lag_margin, high + lag_margin
    if experiment.steps_since_min_sample < CONFIRMATION_STEPS:
        low = min(low, -DELAYED_LOSS_FACTOR * experiment.step_gain)
    # A step with a missing reward may have earned anything from the penalty to the mean reward.
    missing_count = experiment.missing_reward_count
    missing_fraction = missing_count / (missing_count + learner.sums.step_count)
    value, low = (
        x - missing_fraction * (x + guard.missing_reward_penalty)
        for x in (experiment.step_gain, low)
    )
    value, low, high = (x / learner.sums.mean_duration for x in (value, low, high))
    verdict = VERDICT_BETTER if low > 0 else VERDICT_WORSE if high < 0 else VERDICT_INCONCLUSIVE
    return Advantage(verdict, guard.cumulative_gain, value, (low, high))
