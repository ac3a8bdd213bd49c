"""The guard, and a device that learns over `step`. Run: python -m benchmarks.guarding [PART ...]

Set TRACES as for `realistic`.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import rhostream
from benchmarks.common import Table, run_in_parallel, run_parts
from benchmarks.load_testing import start_service
from rhostream_agents.safety.advantage import VERDICT_BETTER
from rhostream_envs.model import model_of
from rhostream_envs.solver import compute_gain, solve
from support.guard_systems import (
    TWO_YEAR_STEP_COUNT,
    Bandit,
    DelayedCostBandit,
    MissingRewardBandit,
    PairedSimulation,
    SeasonalBandit,
    make_access_control_factory,
    make_energy_factory,
    make_floor_heating_factory,
)
from support.servers import MqttClient

SEEDS = range(500, 520)  # the guard's constants were tuned on lower seeds
LEARNERS = ("model-based", "random")
WORSE_BANDIT = partial(Bandit, alternative_mean=0.5)
BETTER_BANDIT = partial(Bandit, alternative_mean=1.5)


class Scenario(NamedTuple):
    make_system: Callable
    step_count: int
    device_count: int = 1
    overrides: dict | None = None  # by step index: the fields of the step's result to replace

    def run_simulation(self, seed, algorithm=None) -> PairedSimulation:
        pair = PairedSimulation(
            self.make_system, seed, algorithm, self.device_count, self.overrides or {}
        )
        return pair.run_until(self.step_count)


def _inject_outlier(reward):
    return {3000: {"reported_reward": reward}}


FLOOR_SCENARIOS = {
    "costs swing by 90%": Scenario(
        partial(SeasonalBandit, alternative_mean=1.3), TWO_YEAR_STEP_COUNT
    ),
    "slow harm, noise 0.1": Scenario(partial(DelayedCostBandit, noise=0.1), 40_000),
    "slow harm, noise 0.3": Scenario(partial(DelayedCostBandit, noise=0.3), 40_000),
    "slow harm, noise 1": Scenario(partial(DelayedCostBandit, noise=1.0), 40_000),
    "half its actions fail": Scenario(partial(MissingRewardBandit, alternative_mean=1.2), 40_000),
    "a glitch of +65535": Scenario(WORSE_BANDIT, 40_000, overrides=_inject_outlier(65535)),
    "a glitch of -65535": Scenario(WORSE_BANDIT, 40_000, overrides=_inject_outlier(-65535)),
    "access control": Scenario(make_access_control_factory(0.25, 2), 100_000),
    "access control, less 5": Scenario(make_access_control_factory(0.25, 2, -5), 100_000),
    "home-battery": Scenario(make_energy_factory("home-battery"), TWO_YEAR_STEP_COUNT // 4),
    "house": Scenario(make_energy_factory("house"), TWO_YEAR_STEP_COUNT),
    "house, spot": Scenario(make_energy_factory("house, spot"), TWO_YEAR_STEP_COUNT),
}


def _format_median_and_min(values):
    return f"{np.median(values):+.1%} ({min(values):+.1%})"


def _format_count(flags):
    return f"{sum(flags)} of {len(flags)}"


def _format_shortfalls(shortfalls):
    return f"{_format_count(shortfalls <= 0.03)} ({shortfalls.max():.1%})"


def _run_seeds(function, *arguments):
    """Call `function(*arguments, seed)` for each seed, and return an array per returned value."""
    return np.array(run_in_parallel(function, [(*arguments, seed) for seed in SEEDS])).T


def _run_floor(name, algorithm, seed):
    pair = FLOOR_SCENARIOS[name].run_simulation(seed, algorithm)
    return pair.compute_max_shortfall(), pair.relative_advantage


def measure_floor():
    """Measure the largest loss against the baseline."""
    rows = []
    for name, scenario in FLOOR_SCENARIOS.items():
        row = [name, f"{scenario.step_count:,}"]
        for algorithm in LEARNERS:
            shortfalls, savings = _run_seeds(_run_floor, name, algorithm)
            row += [_format_shortfalls(shortfalls), f"{np.median(savings):+.1%}"]
        print(*row, sep=" | ", flush=True)  # shows progress, because this part is slow
        rows.append(row)
    headings = [f"{name}: {column}" for name in LEARNERS for column in ("within 3%", "at the end")]
    return Table(["system", "steps", *headings], rows)


def _run_worth(scenario: Scenario, seed):
    pair = scenario.run_simulation(seed)
    return pair.relative_advantage, abs(pair.agent.cumulative_advantage / pair.true_advantage - 1)


def measure_worth():
    """Measure the saving under the guard, and the error of the reported cumulative advantage."""
    scenarios = {
        "house, 180 days": Scenario(make_energy_factory("house"), 180 * 96),
        "home-battery, a year": Scenario(make_energy_factory("home-battery"), 365 * 24),
    }
    for device_count in (1, 100, 1000):
        long_steps = {20_000 + index: {"duration": 8 * 3600} for index in range(device_count)}
        variants = {"": {}, ", a glitch": _inject_outlier(-9999), ", a night": long_steps}
        for suffix, overrides in variants.items():
            name = f"50% better, {device_count:,} at once{suffix}"
            scenarios[name] = Scenario(BETTER_BANDIT, 150_000, device_count, overrides)
    rows = []
    for name, scenario in scenarios.items():
        savings, errors = _run_seeds(_run_worth, scenario)
        rows.append([name, _format_median_and_min(savings), f"{np.median(errors):.0%}"])
    return Table(["system", "gained", "median error of the reported total"], rows)


def _run_floor_heating(make_system, seed):
    pair = PairedSimulation(make_system, seed).run_until(180 * 96)
    reported_saving = pair.agent.cumulative_advantage / abs(sum(pair.baseline_rewards))
    return pair.compute_max_shortfall(), pair.relative_advantage, reported_saving


def measure_hidden_store():
    """Measure the guard on floor heating, whose stored heat is not observed."""
    factories = {
        "spot": make_floor_heating_factory("spot"),
        "spot, `off` allowed only above 19 °C": make_floor_heating_factory(
            "spot", allow={"off": "room > 19"}
        ),
        "time of use": make_floor_heating_factory("time-of-use"),
    }
    rows = []
    for name, make_system in factories.items():
        shortfalls, savings, reported_savings = _run_seeds(_run_floor_heating, make_system)
        max_error = f"{abs(reported_savings - savings).max():.1%}"
        rows.append(
            [name, _format_shortfalls(shortfalls), _format_median_and_min(savings), max_error]
        )
    return Table(["tariff", "within 3%", "gained", "largest error of the reported total"], rows)


def _compute_true_advantage(pair: PairedSimulation):
    """Return the learner's current gain minus the baseline's. A bandit's includes exploration."""
    system = pair.systems[0]
    agent = pair.agent
    if isinstance(system, Bandit):
        deviation_probabilities = [
            agent._get_distribution((state,)).prefer_baseline(0, None).get_probabilities(None)[1]
            for state in range(4)
        ]
        return np.mean(deviation_probabilities) * system.treatment_effect
    model = model_of(system.env)
    states = [{"free": index // 4, "priority": index % 4} for index in range(len(model.allowed))]
    baseline_actions = np.array([system.baseline_policy(state) for state in states])
    return compute_gain(model, agent.greedy_actions()) - compute_gain(model, baseline_actions)


def _run_verdicts(make_system, algorithm, seed):
    """Return the first step with the verdict "better", and whether the last interval covers."""
    pair = PairedSimulation(make_system, seed, algorithm)
    first_better_step = np.inf
    for step_count in range(100, 40_001, 100):
        if pair.run_until(step_count).agent.advantage_verdict == VERDICT_BETTER:
            first_better_step = min(first_better_step, step_count)
    low, high = pair.agent.advantage_interval or (-np.inf, np.inf)
    return first_better_step, low <= _compute_true_advantage(pair) <= high


def measure_verdicts():
    cases = {
        "both actions alike": (Bandit, LEARNERS),
        "the same, in seasons": (partial(SeasonalBandit, alternative_mean=1.0), LEARNERS),
        "50% worse": (WORSE_BANDIT, LEARNERS),
        "50% better": (BETTER_BANDIT, LEARNERS),
        "slow harm, noise 0.1": (partial(DelayedCostBandit, noise=0.1), LEARNERS),
        "half its actions fail": (partial(MissingRewardBandit, alternative_mean=1.2), LEARNERS),
        'access control, against "always accept"': (
            make_access_control_factory(0.5, 0),
            LEARNERS[:1],
        ),
    }
    rows = []
    for name, (make_system, learners) in cases.items():
        for algorithm in learners:
            first_steps, coverage = _run_seeds(_run_verdicts, make_system, algorithm)
            first_step_cell = ""
            if np.isfinite(median_step := np.median(first_steps)):
                first_step_cell = f"{median_step:,.0f} ({_format_count(first_steps <= 20_000)})"
            counts = _format_count(coverage == 1), _format_count(np.isfinite(first_steps))
            rows.append([name, algorithm, *counts, first_step_cell])
    return Table(["system", "learner", "covers", 'ever "better"', "first at step"], rows)


def _run_device(seed):
    """Return the gain, relative to the optimum, of the policy learned from a device's steps."""
    env = rhostream.make_env("access-control")
    with start_service('[agents.queue]\nenv = "access-control"') as (broker, service):
        client = MqttClient(broker.port, "rhostream/queue/action/d")
        message = {"state": env.reset(seed=seed)[0]}
        for _ in range(20_001):
            client.publish_message("rhostream/queue/step/d", message, qos=0, wait=False)
            state, reward, *_ = env.step(json.loads(client.receive_message().payload)["action"])
            message = {"state": state, "reward": reward}
        client.close()
        report = service.wait_for_transitions("queue", 20_000)
    policy = np.array([-1 if action is None else action for action in report["policy"]])
    return compute_gain(model_of(env), policy) / solve(model_of(env)).optimum


def measure_device():
    cells = [f"{_run_device(seed):.1%}" for seed in range(3)]
    return Table(["run", 1, 2, 3], [["the policy's share of the optimum", *cells]])


if __name__ == "__main__":
    run_parts(
        [measure_floor, measure_hidden_store, measure_worth, measure_verdicts, measure_device]
    )
