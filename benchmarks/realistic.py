"""The default learner on realistic systems. Run: python -m benchmarks.realistic [PART ...]

Set TRACES to a directory with brussels_year.csv and solar_home_year.csv to use real traces.
"""

import itertools
import resource
import time
from statistics import median

import numpy as np

import rhostream
from benchmarks.common import Table, run_in_parallel, run_parts
from rhostream.simulation.runner import Simulation
from support.numeric_systems import NUMERIC_SYSTEMS
from support.systems import (
    ENERGY_SYSTEMS,
    EPISODIC_SYSTEMS,
    LOST_SALES_SYSTEMS,
    OTHER_SYSTEMS,
    SYSTEMS,
    Evaluation,
    train_and_evaluate,
)

SEEDS = range(500, 510)  # the learner's constants were tuned on lower seeds
ALL_SYSTEMS = SYSTEMS | NUMERIC_SYSTEMS
HEADINGS = ["task", "chance", "rule", "best", "steps", "greedy policy", "earned"]
HEADINGS += ["intervals that cover", "rho far off", "most CPU, s"]


def _compute_reference_gains(name):
    """Return the gains of the random policy and of the baseline rule, if the system has one."""
    system = ALL_SYSTEMS[name]
    has_rule = hasattr(system.make_env().unwrapped, "rule")
    return system.evaluate_random_policy(), system.evaluate_baseline() if has_rule else None


def _format_median_and_min(values):
    return f"{median(values):.4g} ({min(values):.4g})"


def _format_checkpoint(results: list[Evaluation], max_rho_error):
    """Return the table cells for the results of all seeds at one checkpoint."""
    coverage = [
        result.interval[0] <= result.gain <= result.interval[1]
        for result in results
        if result.interval
    ]
    rho_errors = [abs(result.rho - result.gain) for result in results if result.rho is not None]
    return [
        f"{results[0].step_count:,}",
        _format_median_and_min([result.gain for result in results]),
        _format_median_and_min([result.mean_reward for result in results]),
        f"{sum(coverage)} of {len(coverage)}",
        sum(error > max_rho_error for error in rho_errors),
        f"{max(result.cpu_seconds for result in results):.0f}",
    ]


def _evaluate_systems(checkpoints_by_name):
    reference_gains = run_in_parallel(_compute_reference_gains, zip(checkpoints_by_name))
    jobs = [
        (ALL_SYSTEMS[name], seed, checkpoints)
        for name, checkpoints in checkpoints_by_name.items()
        for seed in SEEDS
    ]
    runs_by_system = itertools.batched(
        run_in_parallel(train_and_evaluate, jobs), len(SEEDS), strict=True
    )
    rows = []
    for name, (random_gain, rule_gain), runs in zip(
        checkpoints_by_name, reference_gains, runs_by_system, strict=True
    ):
        system = ALL_SYSTEMS[name]
        best_gain = system.best_gain or max(result.gain for results in runs for result in results)
        gains = random_gain, rule_gain, system.best_gain
        leading_cells = [name, *("" if gain is None else f"{gain:.4g}" for gain in gains)]
        for results in zip(*runs, strict=True):
            cells = _format_checkpoint(results, max_rho_error=(best_gain - random_gain) / 4)
            rows.append([*leading_cells, *cells])
            leading_cells = [""] * len(leading_cells)
    return Table(HEADINGS, rows)


def measure_stock():
    return _evaluate_systems(dict.fromkeys(LOST_SALES_SYSTEMS, (3000, 10_000, 20_000)))


def measure_queues_and_others():
    overrides = {
        "criss-cross": (20_000, 100_000, 200_000),
        "swing-up": (3000, 20_000),
        "access-control, noise": (3000, 20_000),
    }
    return _evaluate_systems(dict.fromkeys(OTHER_SYSTEMS, (20_000, 100_000)) | overrides)


def measure_energy():
    return _evaluate_systems(
        {
            name: (3000,) if system.has_cost_formula else (10_000,)
            for name, system in ENERGY_SYSTEMS.items()
        }
    )


def measure_episodes():
    return _evaluate_systems(dict.fromkeys(EPISODIC_SYSTEMS, (100_000,)))


def measure_further():
    return _evaluate_systems(dict.fromkeys(NUMERIC_SYSTEMS, (10_000,)))


def _compute_long_run_reward(name, seed):
    system = ALL_SYSTEMS[name]
    simulation = Simulation(system.make_env(), system.make_agent(seed), seed)
    simulation.run(100_000)
    return simulation.total_reward / simulation.total_duration


def measure_long_runs():
    """Measure the mean reward over 100,000 steps, on the tasks whose other tables end earlier."""
    names = [name for name in LOST_SALES_SYSTEMS if name.endswith("noise")]
    names += ["swing-up", "access-control, noise"]
    names += [name for name in ENERGY_SYSTEMS if name.endswith("no formula")]
    rewards = run_in_parallel(_compute_long_run_reward, itertools.product(names, SEEDS[:3]))
    rows = [
        [name, f"{ALL_SYSTEMS[name].evaluate_random_policy():.4g}", _format_median_and_min(values)]
        for name, values in zip(names, np.reshape(rewards, (len(names), -1)), strict=True)
    ]
    return Table(["task", "chance", "earned over 100,000 steps"], rows)


def _run_quantized_thermostat(seed):
    """Run an agent that observes integer degrees, so that "off" appears to hold the temperature."""
    agent = rhostream.make_agent(state={"room": {"min": 0, "max": 40}}, actions=2, mode="shadow")
    temperature = 20.3
    for noise in np.random.default_rng(seed).normal(0, 0.02, 20_000).tolist():
        action = agent.act(int(temperature), baseline=int(temperature < 20.3))
        next_temperature = temperature + 0.225 * action - 0.08 + noise
        reward = -0.15 * action - 0.2 * max(0, 20 - temperature)
        agent.observe(int(temperature), action, reward, int(next_temperature))
        temperature = next_temperature
    return agent.rho, agent.reward_rate, agent.rho_interval is not None


def measure_shadow():
    runs = run_in_parallel(_run_quantized_thermostat, zip(SEEDS))
    rhos, reward_rates, has_interval = np.array(runs).T
    cells = _format_median_and_min(rhos), _format_median_and_min(reward_rates)
    return Table(["rho", "the rule earns", "intervals given"], [[*cells, int(has_interval.sum())]])


def _run_with_outlier(algorithm, name, seed, outlier, is_in_state):
    """Return the mean reward over the 20,000 steps after `outlier`, and the final rho.

    `outlier` replaces a reading if `is_in_state`, and otherwise a reward. None is the control.
    """
    system = SYSTEMS.get(name)
    env = system.make_env() if system else rhostream.make_env(name)
    agent = (
        system.make_agent(seed) if system else rhostream.make_agent(algorithm, env=name, seed=seed)
    )
    simulation = Simulation(env, agent, seed)
    simulation.run(5000)
    (state, action, reward, next_state), options = simulation.step()
    if outlier and is_in_state:
        next_state = simulation.state = next_state | {"speed": outlier}
    elif outlier:
        reward = outlier
    agent.observe(state, action, reward, next_state, **options)
    initial_reward = simulation.total_reward
    simulation.run(20_000)
    return (simulation.total_reward - initial_reward) / 20_000, agent.rho or np.nan


def _format_changes(changes):
    if not np.isfinite(changes).all():
        return ""
    return f"{np.median(changes):+.1%} ({abs(changes).max():.1%})"


def measure_glitches():
    learners = "model-based", "r-learning", "differential-q", "q-learning", "sarsa", "actor-critic"
    cases = [(algorithm, "access-control", False) for algorithm in learners]
    cases += [("model-based", "lost-sales, lead 2", False), ("model-based", "swing-up", True)]
    rows = []
    for algorithm, name, is_in_state in cases:
        # One outlier per seed is enough, because a rejected value does not affect learning.
        jobs = [
            (algorithm, name, seed, value, is_in_state)
            for seed, outlier in zip(SEEDS, itertools.cycle((-9999, 65535, 1e9)))
            for value in (None, outlier)
        ]
        results = np.reshape(run_in_parallel(_run_with_outlier, jobs), (-1, 2, 2))
        control, treatment = results.transpose(1, 2, 0)
        cells = map(_format_changes, (treatment - control) / abs(control))
        rows.append([algorithm, name, "a reading" if is_in_state else "a reward", *cells])
    return Table(["learner", "task", "the glitch", "earnings", "rho"], rows)


def _profile_resources(name):
    system = ALL_SYSTEMS[name]
    simulation = Simulation(system.make_env(), system.make_agent(0), 0)
    start_time = time.process_time()
    cells = []
    for step_count in (20_000, 200_000):
        simulation.run(step_count - simulation.step_count)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        cells += [f"{time.process_time() - start_time:.0f}", f"{peak_mb:.0f}"]
    return [name, *cells, f"{simulation.total_reward / simulation.total_duration:.4g}"]


def measure_cost():
    names = ["house, spot", "house", "home-battery", "lost-sales, lead 4, noise", "swing-up"]
    headings = ["task", "20,000 steps: CPU, s", "MB", "200,000 steps: CPU, s", "MB", "earned"]
    return Table(headings, run_in_parallel(_profile_resources, zip(names), isolate_jobs=True))


if __name__ == "__main__":
    run_parts(
        [
            measure_stock,
            measure_queues_and_others,
            measure_energy,
            measure_episodes,
            measure_further,
            measure_long_runs,
            measure_shadow,
            measure_glitches,
            measure_cost,
        ]
    )
