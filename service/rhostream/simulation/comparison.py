"""Comparison of learners on one simulator, over several seeds."""

import math
import multiprocessing
import os
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from rhostream.sdk.local import make_agent
from rhostream.simulation.runner import make_simulation
from rhostream_envs.errors import EnvError
from rhostream_envs.loading import Env, make_env
from rhostream_envs.model import MAX_QUICK_SOLVE_PAIRS, Model, model_of
from rhostream_envs.solver import compute_gain, solve

POINTS_PER_CURVE = 40


class CurvePoint(NamedTuple):
    step_count: int
    mean_reward: float | None  # since the previous point: per episode, or per unit of time
    greedy_gain: float | None  # exact
    rho: float | None
    has_out_of_range_readings: bool


type LearningCurve = list[CurvePoint]


@dataclass(frozen=True)
class TrainingRun:
    label: str
    settings: dict[str, Any]
    env_name: str
    env_args: dict[str, Any]
    is_episodic: bool
    step_count: int
    seed: int


def compute_curves(runs: Sequence[TrainingRun]) -> Iterator[tuple[TrainingRun, LearningCurve]]:
    """Execute `runs` on all cores, and yield each with its curve, in order of completion."""
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):  # each process has one core
        os.environ.setdefault(variable, "1")
    with multiprocessing.get_context("spawn").Pool(
        processes=min(os.cpu_count() or 1, len(runs)),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),  # the parent handles Ctrl-C
    ) as pool:
        yield from pool.imap_unordered(_compute_curve, runs)


def _compute_curve(run: TrainingRun) -> tuple[TrainingRun, LearningCurve]:
    settings: dict[str, Any] = run.settings | {"seed": run.seed}
    env = make_env(run.env_name, **run.env_args)
    agent = make_agent(**settings)
    model = None if run.is_episodic else _get_solvable_model(env)
    simulation = make_simulation(env, agent, run.seed)
    checkpoints = np.unique(np.linspace(0, run.step_count, POINTS_PER_CURVE + 1).astype(int))
    curve = []
    previous_reward = previous_length = 0.0
    for step_count in checkpoints[1:].tolist():
        simulation.run(step_count - simulation.step_count)
        reward = simulation.completed_episode_reward if run.is_episodic else simulation.total_reward
        length = simulation.episode_count if run.is_episodic else simulation.total_duration
        interval = length - previous_length
        point = CurvePoint(
            step_count=step_count,
            mean_reward=(reward - previous_reward) / interval if interval > 0 else None,
            greedy_gain=compute_gain(model, agent.greedy_actions()) if model else None,
            rho=agent.rho,
            has_out_of_range_readings=simulation.has_out_of_range_readings,
        )
        curve.append(point)
        previous_reward = reward
        previous_length = length
    return run, curve


def compute_optimum(env: Env, is_episodic: bool) -> float | None:
    """Return the optimal `CurvePoint.mean_reward`, or None if unbounded or `env` has no model."""
    model = _get_solvable_model(env)
    try:
        return solve(model, 1.0 if is_episodic else None).optimum if model else None
    except EnvError:
        return None


def _get_solvable_model(env: Env) -> Model | None:
    try:
        return model_of(env, MAX_QUICK_SOLVE_PAIRS)
    except EnvError:
        return None


def compute_mean_and_margin(values: Iterable[float | None]) -> tuple[float, float] | None:
    """Return the mean, and the half-width of its 95% t-interval (NaN for a single value)."""
    sample = [value for value in values if value is not None]
    if len(sample) < 2:
        return (sample[0], math.nan) if sample else None
    t_quantile = float(stdtrit(len(sample) - 1, 0.975))
    return fmean(sample), t_quantile * stdev(sample) / math.sqrt(len(sample))
