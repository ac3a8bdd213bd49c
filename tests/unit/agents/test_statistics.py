"""Known-answer tests of the guard's effect estimator and of the reward statistics."""

import math
from statistics import NormalDist

import numpy as np
import pytest

from rhostream_agents.convergence import MIN_SAMPLES, ConvergenceMonitor
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.reward_statistics import RewardStatistics
from rhostream_agents.safety.advantage import SEQUENTIAL_Z_SCORE, estimate_advantage
from rhostream_agents.safety.effect_estimator import GaussianMixture
from rhostream_agents.safety.loss_budget import LossBudgetGuard, LossLimit
from rhostream_agents.transitions import BY_BASELINE, BY_LEARNER, Transitions

STEP_COUNT = 20_000
PERIOD_STEPS = 100
NOISE_STD = 0.5
IS_LEARNER = np.arange(STEP_COUNT) // PERIOD_STEPS % 2 == 1
# Of the difference between the means of two equally large samples.
STANDARD_ERROR = 2 * NOISE_STD / math.sqrt(STEP_COUNT)


def make_transitions(rewards, **columns):
    states = np.zeros((len(rewards), 1))
    columns.setdefault("action", np.zeros(len(rewards)))
    return Transitions.from_columns(state=states, reward=rewards, next_state=states, **columns)


def sample_rewards(effect, seed):
    return np.random.default_rng(seed).normal(1 + effect * IS_LEARNER, NOISE_STD)


def run_experiment(rewards, duration=1.0) -> LossBudgetGuard:
    """Return a guard that has observed `rewards`, with the arms alternating as in IS_LEARNER."""
    flags = np.where(IS_LEARNER, BY_LEARNER, BY_BASELINE)
    rows = make_transitions(rewards, flags=flags, duration=np.full(STEP_COUNT, duration))
    guard = LossBudgetGuard.create_empty(1)
    guard.add_rows(rows, [Field("x", FieldKind.INTEGER, 0, 0, 1)], LossLimit(0.02, 0.0, True))
    return guard


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("effect", "expected_verdict"),
    [(0.2, "better than your rule"), (0.0, "too early to tell"), (-0.2, "worse than your rule")],
)
def test_advantage_matches_difference_of_means(effect, expected_verdict, seed):
    rewards = sample_rewards(effect, seed)
    difference = rewards[IS_LEARNER].mean() - rewards[~IS_LEARNER].mean()
    guard = run_experiment(rewards)
    advantage = estimate_advantage(guard)
    low, high = advantage.interval
    assert advantage.verdict == expected_verdict
    assert low < effect < high
    assert advantage.value == pytest.approx(difference, abs=0.75 * STANDARD_ERROR)
    gain_per_step = advantage.cumulative / IS_LEARNER.sum()
    assert gain_per_step == pytest.approx(difference, abs=0.6 * STANDARD_ERROR)
    # The model also allows for drift and lags, so it is less certain than the closed form.
    assert 1.5 < (high - low) / (2 * SEQUENTIAL_Z_SCORE * STANDARD_ERROR) < 3.3
    assert guard.experiment.estimator.baseline_noise_std == pytest.approx(NOISE_STD, rel=0.05)


def test_advantage_scales_with_reward_and_inversely_with_duration():
    rewards = sample_rewards(effect=0.2, seed=0)
    original = estimate_advantage(run_experiment(rewards))
    scaled = estimate_advantage(run_experiment(1000 * rewards, duration=4.0))
    assert scaled.value == pytest.approx(250 * original.value, rel=0.01)
    assert scaled.interval == pytest.approx(250 * np.array(original.interval), rel=0.01)
    assert scaled.cumulative == pytest.approx(1000 * original.cumulative, rel=0.01)


@pytest.mark.parametrize("probability", [0.025, 0.3, 0.9])
def test_mixture_quantile_inverts_closed_form_cdf(probability):
    mixture = GaussianMixture(np.array([0.25, 0.75]), np.array([-1.0, 2.0]), np.array([0.5, 3.0]))
    x = mixture.compute_quantile(probability)
    cdf = 0.25 * NormalDist(-1, 0.5).cdf(x) + 0.75 * NormalDist(2, 3).cdf(x)
    assert cdf == pytest.approx(probability, abs=1e-6)


def test_reward_statistics_match_worked_example():
    statistics = RewardStatistics.create_empty(3)
    assert (statistics.reward_rate, statistics.action_shares) == (None, [])
    statistics.add_rows(
        make_transitions([2, -7, 4, 5], action=[0, 2, 2, 2], duration=[1, 0.5, 4, 2.5])
    )
    assert (statistics.transition_count, statistics.total_reward, statistics.total_time) == (
        4,
        4,
        8,
    )
    assert (statistics.max_abs_reward, statistics.min_duration, statistics.max_duration) == (
        7,
        0.5,
        4,
    )
    assert statistics.reward_rate == 0.5
    assert statistics.action_shares == [0.25, 0, 0.75]


@pytest.mark.parametrize(
    ("row_count", "window_start"), [(10_499, 0), (10_500, 500), (12_345, 2000)]
)
def test_recent_statistics_cover_at_least_10_000_transitions(row_count, window_start):
    indices = np.arange(row_count)
    statistics = RewardStatistics.create_empty(2)
    statistics.add_rows(make_transitions(indices, action=indices >= 5000))
    assert statistics.reward_rate == (window_start + row_count - 1) / 2
    assert statistics.action_shares[0] == (5000 - window_start) / (row_count - window_start)


@pytest.mark.parametrize("batch_size", [1, 37, 2000])
def test_total_reward_is_summed_in_log_order(batch_size):
    rewards = np.random.default_rng(0).lognormal(0, 5, 2000)
    statistics = RewardStatistics.create_empty(1)
    for start in range(0, len(rewards), batch_size):
        statistics.add_rows(make_transitions(rewards[start : start + batch_size]))
    assert statistics.total_reward == np.cumsum(rewards)[-1]


def test_remapping_moves_action_counts_and_drops_removed_actions():
    statistics = RewardStatistics.create_empty(3)
    statistics.add_rows(make_transitions(np.zeros(8), action=[0, 1, 1, 1, 1, 2, 2, 2]))
    statistics.remap_actions(np.array([3, -1, 0]), 4)
    assert statistics.action_shares == [0.75, 0, 0, 0.25]


def test_convergence_needs_later_half_of_samples_within_two_percent():
    monitor = ConvergenceMonitor([], 0)
    for rho in [0.0] * (MIN_SAMPLES - 1) + [100.0] * MIN_SAMPLES:
        assert not monitor.has_converged(100.0, 0.0)
        monitor.add_sample(rho)
    assert monitor.has_converged(102.0, 0.0)
    assert not monitor.has_converged(102.1, 0.0)
    assert monitor.has_converged(102.1, 1100.0)  # a tenth of the TD error exceeds rho
