"""`rhostream compare`."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from rhostream.cli import options
from rhostream.cli.options import make_option
from rhostream.cli.output import console, format_number, make_progress_bar, make_table
from rhostream.cli.tables import write_csv
from rhostream.errors import RhostreamError
lazy from rhostream.simulation.comparison import (
    LearningCurve,
    TrainingRun,
    compute_curves,
    compute_mean_and_margin,
    compute_optimum,
)
lazy from rhostream.simulation.plots import plot_curves
lazy from rhostream_envs.introspection import describe_actions, probe_random_rollout
lazy from rhostream_envs.loading import make_env

DEFAULT_LEARNERS = ["model-based", "r-learning", "differential-q", "q-learning", "sarsa", "random"]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
CSV_HEADER = ("algorithm", "seed", "steps", "earned", "greedy", "rho")


def compare_learners(
    context: Context,
    env: options.EnvName,
    algorithms: Annotated[
        list[str] | None,
        Option(metavar="NAME[:KEY=VALUE]...", help="Learners, between commas or spaces."),
    ] = None,
    seed_count: Annotated[int, make_option("seeds", "Runs of each learner.", "N", min=1)] = 5,
    step_count: Annotated[int, make_option("steps", "Steps of each run.", "N", min=1)] = 50_000,
    csv: Annotated[Path | None, Option(help="Write every run's curve here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the curves here: .png, .svg or .pdf.")] = None,
    arguments: options.EnvArgs = None,
    ranges: options.Ranges = None,
) -> None:
    """Compare learners on a simulator, in process and on all cores."""
    for path in (csv, plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise RhostreamError(f"cannot write {path}: specify a file in an existing directory")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise RhostreamError(f"--plot {plot}: the name must end in {', '.join(PLOT_SUFFIXES)}")
    env_args = options.parse_assignments(arguments)
    simulator = make_env(env, **env_args)
    describe_actions(simulator)  # rejects continuous actions
    has_episodes, has_durations = probe_random_rollout(simulator)
    is_episodic = has_episodes and not has_durations  # with durations, the objective is the rate
    learner_labels = ",".join([*(algorithms or []), *context.args]).replace(",", " ").split()
    curves_by_learner: dict[str, list[LearningCurve]] = {
        label: [[]] * seed_count for label in learner_labels or DEFAULT_LEARNERS
    }
    runs = []
    for label in curves_by_learner:
        algorithm, *assignments = label.split(":")
        overrides = options.parse_assignments(assignments) | {"algorithm": algorithm}
        settings = options.build_env_settings("compared", env, arguments, ranges, **overrides)
        runs += [
            TrainingRun(label, settings.values, env, env_args, is_episodic, step_count, seed)
            for seed in range(seed_count)
        ]
    with make_progress_bar() as bar:
        for run, curve in bar.track(compute_curves(runs), len(runs), description="comparing"):
            curves_by_learner[run.label][run.seed] = curve

    optimum = compute_optimum(simulator, is_episodic)
    reward_unit = "per episode" if is_episodic else "per unit of time"
    title = f"{env}: {step_count:,} steps, {seed_count} seeds"
    _print_results(title, curves_by_learner)
    console.print(f"Means with 95% intervals. Earnings are {reward_unit}, exploration included.")
    if optimum is not None:
        console.print(f"The optimum is {optimum:.6f}{', with no time limit' * is_episodic}.")
    last_points = (curve[-1] for curves in curves_by_learner.values() for curve in curves)
    if any(point.has_out_of_range_readings for point in last_points):
        console.print("Some readings were out of range, and went to the nearest bin; see --range.")
    if csv:
        _write_curves(csv, curves_by_learner)
    if plot:
        plot_curves(plot, title, curves_by_learner, optimum, reward_unit)


def _print_results(title: str, curves_by_learner: dict[str, list[LearningCurve]]) -> None:
    has_gain = next(iter(curves_by_learner.values()))[0][-1].greedy_gain is not None
    headings = ["learner", "earned at the end", *["greedy policy's gain"] * has_gain, "rho"]
    results = make_table(*headings, title=title)
    for label, curves in curves_by_learner.items():
        mean_reward = _format_interval(curve[-1].mean_reward for curve in curves)
        greedy_gain = _format_interval(curve[-1].greedy_gain for curve in curves)
        rho = _format_interval(curve[-1].rho for curve in curves)
        results.add_row(label, mean_reward, *[greedy_gain] * has_gain, rho)
    console.print(results)


def _format_interval(values: Iterable[float | None]) -> str:
    mean, margin = compute_mean_and_margin(values) or (None, math.nan)
    return format_number(mean) + ("" if math.isnan(margin) else f" ± {margin:.2g}")


def _write_curves(path: Path, curves_by_learner: dict[str, list[LearningCurve]]) -> None:
    rows = [
        (label, seed, point.step_count, point.mean_reward, point.greedy_gain, point.rho)
        for label, curves in curves_by_learner.items()
        for seed, curve in enumerate(curves)
        for point in curve
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, [CSV_HEADER, *rows])
