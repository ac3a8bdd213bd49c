"""The guard's loss limit and reports, on systems that would bias a naive comparison."""

from functools import partial
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream.reporting.status import WorkerStatus, build_status
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.safety.action_selection import ArmAssigner
from rhostream_agents.transitions import BY_BASELINE, BY_LEARNER
from support.guard_systems import (
    Bandit,
    DelayedCostBandit,
    MissingRewardBandit,
    PairedSimulation,
    SeasonalBandit,
    StepResult,
    make_access_control_factory,
    make_energy_factory,
)
from support.harness import AgentHarness, make_transitions

BETTER_SYSTEM = partial(Bandit, alternative_mean=1.5)
WORSE_SYSTEM = partial(Bandit, alternative_mean=0.5)
NIGHT_PAUSE = {"duration": 8 * 3600}


@pytest.mark.parametrize("algorithm", [None, "random"])
@pytest.mark.parametrize(
    ("system", "seed", "upsets"),
    [
        (partial(SeasonalBandit, alternative_mean=1.3), 0, {}),
        (partial(SeasonalBandit, alternative_mean=1.3), 4, {}),
        (partial(DelayedCostBandit, noise=0.1), 0, {}),
        (partial(MissingRewardBandit, alternative_mean=1.2), 0, {}),
        (WORSE_SYSTEM, 0, {3000: {"reported_reward": 65535}}),
        (WORSE_SYSTEM, 0, {10: {"reported_reward": 65535}}),
        (make_access_control_factory(0.25, 2, -5), 0, {}),
    ],
    ids=["autumn", "spring", "delayed loss", "failures", "glitch", "early glitch", "queue"],
)
def test_loss_limit_holds_while_learner_acts(system, seed, upsets, algorithm):
    twins = PairedSimulation(system, seed, algorithm, overrides=upsets).run_until(12_000)
    assert twins.compute_max_shortfall() <= 0.03
    assert twins.rewards != twins.baseline_rewards
    assert twins.agent.advantage_verdict != "better than your rule"


@pytest.mark.parametrize(
    ("devices", "upsets"),
    [
        (1, {3000: {"reported_reward": -9999}}),
        (1, {8000: NIGHT_PAUSE}),
        (200, {8000 + n: NIGHT_PAUSE for n in range(200)}),
    ],
    ids=["glitch", "night", "a fleet's night"],
)
def test_better_learner_takes_over_and_reports_its_true_gain(devices, upsets):
    twins = PairedSimulation(BETTER_SYSTEM, 0, None, devices, upsets).run_until(20_000)
    previous_gain = twins.true_advantage
    agent = twins.agent
    assert (
        0.44 < (twins.run_until(30_000).true_advantage - previous_gain) / 10_000 < 0.495
    )  # the baseline keeps 5%
    assert agent.advantage_verdict == "better than your rule"
    assert agent.advantage_interval[0] < 0.497 < agent.advantage_interval[1]
    assert agent.advantage == pytest.approx(0.5, abs=0.02)
    assert agent.cumulative_advantage == pytest.approx(twins.true_advantage, rel=0.04)


def test_house_heating_cost_falls_within_three_months():
    twins = PairedSimulation(make_energy_factory("house"), 0).run_until(90 * 96)
    assert twins.compute_max_shortfall() <= 0.03
    assert twins.relative_advantage > 0.02
    assert twins.agent.cumulative_advantage == pytest.approx(twins.true_advantage, rel=0.2)
    assert twins.agent._agent.guard.experiment.covariate_fields == [
        1,
        2,
    ]  # the weather and the hour


@pytest.mark.parametrize("seed", [0, 2])
def test_loss_limit_holds_for_random_learner_in_heat_wave(seed):
    twins = PairedSimulation(make_energy_factory("house"), seed, "random").run_until(365 * 96)
    assert twins.compute_max_shortfall() <= 0.03
    assert twins.rewards != twins.baseline_rewards


def test_degraded_learner_is_stopped_before_losing_its_gains():
    twins = PairedSimulation(BETTER_SYSTEM, 0, "random").run_until(20_000)
    previous_gain = twins.true_advantage
    twins.systems[0].alternative_mean = -1.0
    assert twins.run_until(40_000).true_advantage > 0.7 * previous_gain > 1000
    assert twins.agent.advantage_verdict == "worse than your rule"


class PerturbedSystem(Bandit):
    """A system whose outcomes pass through `transform(step, step_index)`."""

    def __init__(self, seed, transform, alternative_mean=0.8):
        super().__init__(seed, alternative_mean, noise=0.1)
        self.transform = transform

    def step(self, action):
        return self.transform(super().step(action), self.step_count)


def scale_step(step, factor, duration=1.0):
    return StepResult(step.reward * factor, step.reported_reward * factor, duration)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "transform",
    [
        lambda step, n: scale_step(step, 3 if n > 4000 else 1),
        lambda step, n: scale_step(step, 50, 50) if n > 4000 else step,
        lambda step, n: scale_step(step, 0.02, 0.02) if n < 80 else step,
    ],
    ids=["level jump", "longer steps", "short initial steps"],
)
def test_sudden_change_is_not_attributed_to_learner(transform, seed):
    twins = PairedSimulation(
        partial(PerturbedSystem, transform=transform), seed, "random"
    ).run_until(5000)
    previous_gain = twins.true_advantage
    assert twins.run_until(10_000).compute_max_shortfall() <= 0.03
    assert twins.true_advantage < previous_gain  # the learner still acts
    assert twins.agent.cumulative_advantage < 0


def test_learner_without_gain_is_suspended_while_allowance_is_low():
    make_system = partial(
        PerturbedSystem,
        transform=lambda step, n: scale_step(step, 0.2 if 10_000 < n < 20_000 else 1),
    )
    twins = PairedSimulation(make_system, 0, "random").run_until(40_000)
    is_different = np.not_equal(twins.rewards, twins.baseline_rewards)
    assert is_different[:10_000].any()
    assert not is_different[12_000:22_000].any()
    assert is_different[25_000:].any()


def test_anomalously_low_reward_revokes_lease():
    bench = AgentHarness(algorithm="random")
    row_count = 10_000
    zeros = np.zeros(row_count)
    rewards = np.random.default_rng(0).uniform(0.9, 1.1, row_count)
    flags = np.where(np.arange(row_count) // 50 % 10 == 5, BY_LEARNER, BY_BASELINE)
    bench.send_messages(
        bench.encode_batch(make_transitions(zeros, zeros, rewards, zeros, flags=flags))
    )
    for seq, (reward, has_lease) in enumerate([(0.89, True), (0.8, False)], row_count):
        bench.send_messages(
            bench.encode_batch(
                make_transitions([0], [0], [reward], [0], flags=[BY_LEARNER]), seq=seq
            )
        )
        assert bench.agent.guard.slack > 80
        assert (bench.agent.guard.lease.steps > 0) == has_lease


@pytest.mark.parametrize("seed", range(6))
def test_verdict_persists_between_learner_periods(seed):
    """The baseline's rewards are constant, so they do not reveal the learner's noise."""
    twins = PairedSimulation(partial(Bandit, alternative_mean=0, noise=0), seed, "random")
    intervals = [
        twins.run_until(step_count).agent.advantage_interval
        for step_count in range(6000, 20_001, 1000)
    ]
    assert all(low < -0.5 < high for low, high in intervals)
    assert sum(high >= 0 for _, high in intervals) <= 2  # a period may start with high rewards


@pytest.mark.parametrize("initial_scale", [1e-16, 1e-60])
def test_initially_tiny_reading_does_not_bias_estimate(initial_scale):
    agent = rhostream.make_agent(
        "random", state={"x": "reading"}, actions=2, screen_outliers=False, seed=0
    )
    rng = Random(0)
    x = 0.0
    total_loss = 0
    for step in range(6000):
        action = agent.act(x, baseline=0)
        next_x = rng.random() * (initial_scale if step < 200 else 1)
        agent.observe(x, action, rng.gauss(1 - action / 2, 0.1), x := next_x)
        total_loss += action / 2
    assert agent.cumulative_advantage == pytest.approx(-total_loss, rel=0.05)


def test_heterogeneous_devices_are_not_mistaken_for_an_effect():
    def make_device(seed):
        return PerturbedSystem(
            seed, lambda step, _: scale_step(step, 1 + seed // 1000 / 5), alternative_mean=1.0
        )

    for seed in range(5):
        twins = PairedSimulation(make_device, seed, "random", device_count=10)
        verdicts = {twins.run_until(n).agent.advantage_verdict for n in range(250, 6000, 250)}
        assert verdicts == {"too early to tell"}


def test_seeded_run_does_not_depend_on_status_reads():
    polled = PairedSimulation(BETTER_SYSTEM, 0, "random")
    unpolled = PairedSimulation(BETTER_SYSTEM, 0, "random")
    for step_count in range(7, 3000, 7):
        assert polled.run_until(step_count).agent.transitions == step_count
    assert polled.rewards == unpolled.run_until(step_count).rewards


def test_extra_duration_is_charged_at_baseline_rate():
    """Action 1 earns 1.5 times the reward, but takes three times as long."""
    agent = rhostream.make_agent("random", states=1, actions=2, seed=0)
    total_reward = 0
    total_time = 0
    for _ in range(15_000):
        action = agent.act(0, baseline=0)
        agent.observe(0, action, 1 + action / 2, 0, duration=1 + 2 * action)
        total_reward = total_reward + 1 + action / 2
        total_time = total_time + 1 + 2 * action
    assert 0.97 < total_reward / total_time < 0.995
    assert agent.advantage == pytest.approx(1.25 / 2 - 1, abs=0.05)


def test_episodes_are_compared_by_return():
    """Every step earns 1, and action 1 ends an episode early."""
    agent = rhostream.make_agent(states=1, actions=2, seed=0, epsilon=1)
    rng = Random(0)
    episode_count = 0
    for _ in range(20_000):
        action = agent.act(0, baseline=0)
        agent.observe(
            0, action, 1, 0, terminated=(is_terminal := rng.random() < 0.1 + 0.4 * action)
        )
        episode_count += is_terminal
    assert 20_000 / episode_count > 9.4
    assert agent.advantage_interval[0] < 1 / 0.3 - 10 < agent.advantage_interval[1]
    assert agent.advantage == pytest.approx(1 / 0.3 - 10, rel=0.2)


def test_shadow_mode_reports_advantage_as_an_estimate():
    system = make_energy_factory("house")(0)
    agent = rhostream.make_agent(**system.settings, mode="shadow")
    assert (agent.advantage, agent.advantage_verdict, agent.cumulative_advantage) == (None,) * 3
    for _ in range(2000):
        state = system.state
        action = agent.act(state, baseline=system.rule())
        agent.observe(state, action, system.step(action).reward, system.state)
    assert 0.2 < agent.advantage / abs(agent.reward_rate) < 0.4
    assert (agent.advantage_interval, agent.cumulative_advantage) == (None, 0)
    assert "an estimate" in agent.advantage_verdict


def test_live_mode_reports_no_comparison():
    agent = rhostream.make_agent("random", states=1, actions=2, mode="live")
    for _ in range(500):
        agent.observe(0, action := agent.act(0, baseline=0), action, 0)
    assert (agent.advantage, agent.cumulative_advantage) == (None, 0)
    assert "not compared" in agent.advantage_verdict


def test_budget_depends_only_on_log():
    rng = np.random.default_rng(0)
    row_count = 3000
    states = rng.integers(4, size=row_count + 1)
    is_learner = np.arange(row_count) // 70 % 3 == 2
    flags = np.where(is_learner, BY_LEARNER, BY_BASELINE)
    rows = make_transitions(
        states[:-1], is_learner, rng.normal(is_learner), states[1:], flags=flags
    )
    single_batch = AgentHarness()
    restarted = AgentHarness()
    single_batch.send_messages(single_batch.encode_batch(rows))
    for start in range(0, row_count, 37):
        restarted.send_messages(restarted.encode_batch(rows[start : start + 37], seq=start))
        if start % 5 == 0:
            restarted.write_snapshot()
        else:
            restarted.simulate_crash()
    assert restarted.agent.guard.slack == single_batch.agent.guard.slack
    assert (
        restarted.state.policy_view.get_advantage()
        == single_batch.state.policy_view.get_advantage()
    )
    earnings = build_status(restarted.processor, WorkerStatus(), 0).earnings
    assert earnings == pytest.approx({"learner": 1, "baseline": 0}, abs=0.25)


def test_proposed_covariates_are_logged():
    system = make_energy_factory("house")(0)
    bench = AgentHarness(algorithm=None, states=None, actions=None, **system.settings)
    outcome = {}
    for _ in range(500):
        (reply,) = bench.send_messages(
            {"state": system.state, "baseline": system.rule(), **outcome}, kind="step"
        )
        outcome = {"reward": system.step(reply["action"]).reward}
    guard = bench.state.agent.guard
    bench.simulate_crash()
    assert (
        bench.state.agent.guard.experiment.covariate_fields
        == guard.experiment.covariate_fields
        != []
    )
    assert bench.state.agent.guard.slack == guard.slack


def test_arm_assignment_matches_share_across_sources_and_over_time():
    rng = Random(0)
    assigners = [ArmAssigner() for _ in range(2000)]
    assert np.mean([assigner.assign_step(0.3, rng) for assigner in assigners]) == pytest.approx(
        0.3, abs=0.03
    )
    assignments = np.array([assigners[0].assign_step(0.3, rng) for _ in range(100_000)])
    assert assignments.mean() == pytest.approx(0.3, abs=0.01)
    assert 150 < np.count_nonzero(np.diff(assignments)) < 300


@pytest.mark.parametrize(
    ("scores", "expected_action"),
    [([np.nan] * 3, 1), ([5, np.nan, 7], 1), ([2, 2, 2], 1), ([1, 2, 3], 2), ([np.nan, 2, 1], 0)],
)
def test_learner_deviates_from_baseline_only_with_evidence(scores, expected_action):
    probabilities = (
        Distribution(scores, untried_first=True).prefer_baseline(1, None).get_probabilities(None)
    )
    assert probabilities[expected_action] == 1
