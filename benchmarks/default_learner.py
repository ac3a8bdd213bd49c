"""The default learner on tabular tasks. Run: python -m benchmarks.default_learner [PART ...]"""

import itertools
import math
import time
import tracemalloc
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.common import Table, TabularRun, run_in_parallel, run_parts
from support.streams import generate_random_columns, record_threshold_policy, train_on_columns

SEEDS = range(100, 120)  # the learner's constants were tuned on seeds 0 to 19
CHECKPOINTS = (2_000, 20_000, 200_000)  # the step counts at which a run is evaluated
MAX_RECOVERY_STEPS = 300_000
TASK_NAMES = (
    "access-control printer-mail river-swim inventory maintenance routing battery autoscaling"
)
TASKS = {name: (name,) for name in TASK_NAMES.split()} | {
    "random, 20 x 3": ("random-mdp", (("layout", 11),)),
    "random, 50 x 4": ("random-mdp", (("layout", 12), ("states", 50), ("actions", 4))),
}
HELD_OUT_TASKS = {
    name.lower(): (f"benchmarks.held_out:{name}",) for name in ("Grid", "Pricing", "Fishery")
}
CHANGED_TASKS = {
    "p from 0.06 to 0.15": ("access-control", (("p", 0.15),)),
    "h from 0.5 to 0.1": ("access-control", (("h", 0.1),)),
    "demand from 3 to 7": ("inventory", (("demand", 7),)),
    "routing's speeds swapped": ("routing", (("speeds", (0.25, 0.5)),)),
}


class Quality(NamedTuple):
    """A run's quality at one checkpoint. The first three fields are relative to the optimum."""

    policy_gain: float
    mean_reward: float
    rho_error: float
    has_interval: bool
    is_gain_in_interval: bool

    @classmethod
    def from_runs(cls, runs):
        """Return the results of `evaluate_quality` with each field as a (run, checkpoint) array."""
        return cls(*np.moveaxis(np.asarray(runs), -1, 0))


class Recovery(NamedTuple):
    step_count: float
    alarm_count: int


def format_percentages(fractions):
    return " / ".join(f"{100 * fraction:.1f}" for fraction in fractions)


def format_step_count(step_count, max_steps=200_000):
    return f"over {max_steps:,}" if step_count == math.inf else f"{step_count:,.0f}"


def evaluate_quality(task, seed, checkpoints=CHECKPOINTS, scale=1.0, shift=0.0):
    """Run the default learner on `task`, and return its `Quality` at each of `checkpoints`."""
    run = TabularRun(task, seed, scale, shift)
    results = []
    for step_count in checkpoints:
        true_gain = run.run_until(step_count).gain * scale + shift
        interval = run.agent.rho_interval
        result = Quality(
            policy_gain=run.relative_gain,
            mean_reward=run.total_reward / step_count / run.optimum,
            rho_error=(run.agent.rho - true_gain) / scale / run.optimum,
            has_interval=interval is not None,
            is_gain_in_interval=interval is not None and interval[0] <= true_gain <= interval[1],
        )
        results.append(result)
    return results


def _format_quality(runs):
    results = Quality.from_runs(runs)
    counts = zip(results.is_gain_in_interval.sum(0), results.has_interval.sum(0), strict=True)
    return [
        format_percentages(results.policy_gain.mean(0)),
        format_percentages(results.mean_reward.mean(0)[-1:]),
        format_percentages(results.rho_error.mean(0)),
        format_percentages(np.median(abs(results.rho_error), axis=0)[-1:]),
        " / ".join(f"{hit_count:.0f} of {total_count:.0f}" for hit_count, total_count in counts),
    ]


def measure_quality():
    rows = []
    for title, tasks in (("mean", TASKS), ("mean, held out", HELD_OUT_TASKS)):
        runs = run_in_parallel(evaluate_quality, itertools.product(tasks.values(), SEEDS))
        runs_by_task = itertools.batched(runs, len(SEEDS), strict=True)
        for name, task_runs in zip(tasks, runs_by_task, strict=True):
            rows.append([name, *_format_quality(task_runs)])
        rows.append([f"**{title}**", *_format_quality(runs)])
    rho_headings = ["rho's mean error", "median size", "intervals that cover"]
    return Table(["task", "greedy policy", "earned", *rho_headings], rows)


def measure_invariance():
    """Measure quality under affine transformations of the reward."""
    rows = []
    for scale, shift in ((1, 0), (1000, 0), (1, 100), (1, -100)):
        jobs = [
            (task, seed, CHECKPOINTS, scale, shift) for task in TASKS.values() for seed in SEEDS[:5]
        ]
        results = Quality.from_runs(run_in_parallel(evaluate_quality, jobs))
        cells = (
            format_percentages(results.policy_gain.mean(0)),
            format_percentages(results.mean_reward.mean(0)[-1:]),
        )
        rows.append([f"{scale} r {shift:+}", *cells])
    return Table(["rewards", "greedy policy", "earned"], rows)


def count_steps_to_optimum(task, seed, settings, max_steps=200_000, run: TabularRun | None = None):
    """Return the steps until the first of three consecutive checks at 99% of the optimum.

    Checks are 25% apart. The result is infinite beyond `max_steps`. A given `run` is continued.
    """
    run = run or TabularRun(task, seed, **settings)
    start_step = run.step_count
    step_count = 20
    streak = []
    while len(streak) < 3 and (streak or step_count <= max_steps):
        streak = (
            [*streak, step_count]
            if run.run_until(start_step + step_count).relative_gain >= 0.99
            else []
        )
        step_count = int(step_count * 1.25)
    return streak[0] if streak else math.inf


def _compute_median_steps(task, seeds, settings, max_steps=200_000):
    return median(
        run_in_parallel(
            count_steps_to_optimum, [(task, seed, settings, max_steps) for seed in seeds]
        )
    )


def measure_speed():
    """Compare sample efficiency with differential Q-learning, tuned by grid search per task."""
    keys = ("step_size", "epsilon", "eta")
    grid = [  # None selects the default
        {"algorithm": "differential-q"}
        | {key: value for key, value in zip(keys, values, strict=True) if value}
        for values in itertools.product([None, 0.3, 0.03], [None, 0.1, 1.0], [None, 0.2])
    ]
    untuned_settings = grid[0]
    rows, ratios = [], []
    for name, task in TASKS.items():
        best_settings = untuned_settings
        best_steps = 200_000
        for settings in grid:  # tuned on 5 other seeds
            step_count = _compute_median_steps(task, range(5), settings, best_steps)
            if step_count < best_steps:
                best_settings = settings
                best_steps = step_count
        default_steps = _compute_median_steps(task, SEEDS, {})
        tuned_steps = _compute_median_steps(task, SEEDS, best_settings)
        untuned_steps = _compute_median_steps(task, SEEDS, untuned_settings)
        if untuned_steps < tuned_steps:  # the search can overfit to five seeds
            best_settings = untuned_settings
            tuned_steps = untuned_steps
        ratios.append(1.0 if default_steps == tuned_steps else default_steps / tuned_steps)
        label = ", ".join(f"{key} {best_settings[key]}" for key in keys if key in best_settings)
        step_cells = format_step_count(default_steps), format_step_count(tuned_steps)
        rows.append([name, *step_cells, label or "defaults", f"{ratios[-1]:.2f}"])
    rows.append(["**median**", "", "", "", f"{median(ratios):.2f}"])
    return Table(["task", "model-based", "differential-q", "its best setting", "ratio"], rows)


def run_with_change(task, seed, algorithm):
    """Train with the default arguments of `task`, then apply its arguments and time recovery."""
    run = TabularRun(task[:1], seed, algorithm=algorithm).run_until(100_000 + seed * 97 % 2000)
    run.switch_task(task)
    step_count = count_steps_to_optimum(task, seed, {}, MAX_RECOVERY_STEPS, run)
    return Recovery(step_count=step_count, alarm_count=run.agent._get_estimate().changes)


def measure_change():
    rows = []
    for name, task in CHANGED_TASKS.items():
        results = run_in_parallel(run_with_change, [(task, seed, "model-based") for seed in SEEDS])
        row = [
            name,
            format_step_count(median(result.step_count for result in results), MAX_RECOVERY_STEPS),
            f"{sum(result.step_count <= 10_000 for result in results)} of {len(results)}",
            sum(result.alarm_count for result in results),
        ]
        for algorithm in ("r-learning", "differential-q"):
            results = run_in_parallel(
                run_with_change, [(task, seed, algorithm) for seed in SEEDS[:6]]
            )
            row.append(
                format_step_count(
                    median(result.step_count for result in results), MAX_RECOVERY_STEPS
                )
            )
        rows.append(row)
    return Table(
        ["change", "median steps", "within 10,000", "alarms", "r-learning", "differential-q"], rows
    )


def count_false_alarms(task, seed):
    """Return the number of drift alarms in a million steps of the stationary `task`."""
    return TabularRun(task, seed).run_until(1_000_000).agent._get_estimate().changes


def measure_false_alarms():
    alarm_counts = run_in_parallel(count_false_alarms, itertools.product(TASKS.values(), SEEDS[:2]))
    row = [f"{len(alarm_counts) * 10**6:,}", sum(alarm_counts)]
    return Table(["steps without a change", "alarms"], [row])


def _compute_worst_relative_gain(algorithm, seed):
    run = TabularRun(("access-control",), seed, algorithm=algorithm)
    return min(run.run_until(step_count).relative_gain for step_count in (20_000, 100_000))


def _compute_off_policy_relative_rho(algorithm, h, optimum, seed):
    """Return rho / `optimum`, learned from a fixed rule that deviates on 0.2% of its steps."""
    return (
        train_on_columns(record_threshold_policy(200_000, seed, 0.002, h=h), algorithm).rho
        / optimum
    )


def measure_repairs():
    """Check the TD learners for an overestimated rho, and for policies that earn nothing."""
    optima_by_h = {0.5: 3.734421, 0.25: 2.747642}
    rows = []
    for algorithm in ("r-learning", "differential-q"):
        jobs = [(algorithm, h, gain, seed) for h, gain in optima_by_h.items() for seed in SEEDS]
        rhos = run_in_parallel(_compute_off_policy_relative_rho, jobs)
        jobs = [(algorithm, seed) for seed in range(1000, 1200)]
        gains = run_in_parallel(_compute_worst_relative_gain, jobs)
        failure_count = sum(gain < 0.01 for gain in gains)
        rows.append(
            [
                algorithm,
                format_percentages([max(rhos)]),
                failure_count,
                format_percentages([min(gains)]),
            ]
        )
    return Table(
        ["learner", "highest rho, with deviations", "runs that earn nothing", "worst policy"], rows
    )


def measure_scaling():
    rows = []
    for state_count, step_count in itertools.product((10_000, 100_000), (100_000, 1_000_000)):
        columns = generate_random_columns(step_count, state_count=state_count)
        tracemalloc.start()
        start_time = time.perf_counter()
        agent = train_on_columns(columns, "model-based", states=state_count)
        planning_start_time = time.perf_counter()
        assert agent.rho is not None
        durations = (
            f"{planning_start_time - start_time:.2f}",
            f"{time.perf_counter() - planning_start_time:.1f}",
        )
        peak_mb = tracemalloc.get_traced_memory()[1] // 10**6
        tracemalloc.stop()
        rows.append([f"{state_count:,}", f"{step_count:,}", *durations, peak_mb])
    return Table(["states", "transitions", "counting, s", "assessing, s", "peak MB"], rows)


if __name__ == "__main__":
    run_parts(
        [
            measure_quality,
            measure_invariance,
            measure_speed,
            measure_change,
            measure_false_alarms,
            measure_repairs,
            measure_scaling,
        ]
    )
