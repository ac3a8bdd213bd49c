"""The rates that are computed before each update, and the running averages after it."""

import math
from typing import NamedTuple

import msgspec

from rhostream_agents.jit import jit_inline
from rhostream_agents.schedules import Schedule, compute_rate
from rhostream_agents.schemas import Schema
from rhostream_agents.td.steps import Steps, compound_discount
from rhostream_agents.td.weights import Weights
from rhostream_agents.transitions import TERMINATED, Array

# `average_rho` mostly weights the latest fifth of the updates, but this limit lets it track change.
MAX_RHO_WINDOW = 50_000
AVERAGING_WINDOW_STEPS = 1000  # for `mean_duration` and `mean_abs_error`
RHO_WARM_UP_STEPS = 20


class Progress(Schema):
    """The running statistics, which a kernel receives as a NumPy record."""

    update_count: int = msgspec.field(name="updates")
    rho: float  # the rule's noisy iterate
    average_rho: float
    mean_duration: float = msgspec.field(name="usual_duration")
    mean_abs_error: float = msgspec.field(name="usual_error")


class Hyperparameters(NamedTuple):
    step_size: Schedule
    rho_step_size: Schedule
    eta: float  # rho's step size is max(rho_step_size, eta * step_size)
    discount: float  # NaN for average reward
    is_textbook: bool
    initializes_rho: bool  # rho starts from the first rewards instead of 0


class Rates(NamedTuple):
    step_size: Array  # one per tiling
    rho_step_size: float
    discount: float


@jit_inline
def begin_step(
    q: Weights, steps: Steps, t: int, params: Hyperparameters, progress: Progress, step_size: Array
) -> Rates:
    """Count step `t` and its visits, and return its rates. `step_size` is overwritten."""
    time = progress.update_count = progress.update_count + 1
    tiling_count = len(step_size)
    duration = steps.duration[t]
    column = steps.action[t] if q.cells.shape[1] > 1 else 0
    total_step_size = 0.0
    for k in range(tiling_count):
        row = steps.state[t, k]
        visits = q.visits[row, column] = q.visits[row, column] + 1
        is_unset = visits == 1 and math.isnan(q.cells[row, column])
        rate = (
            1.0 if is_unset else compute_rate(params.step_size, visits, time) * (1 / tiling_count)
        )
        step_size[k] = rate
        total_step_size += rate
    if not math.isnan(params.discount):
        discount = compound_discount(params.discount, steps, t)
        return Rates(step_size, 0.0, 0.0 if steps.flags[t] & TERMINATED else discount)
    if duration != progress.mean_duration:
        window = min(time, AVERAGING_WINDOW_STEPS)
        progress.mean_duration += (duration - progress.mean_duration) / window
    if time <= RHO_WARM_UP_STEPS and params.initializes_rho:
        _initialize_rho(progress, steps.reward[t], duration)
    rate = max(compute_rate(params.rho_step_size, time, time), params.eta * total_step_size)
    # Scaling makes learning invariant to the unit of time.
    time_scale = 1.0 if params.is_textbook else max(progress.mean_duration, rate * duration)
    return Rates(step_size, rate / time_scale, 1.0)


@jit_inline
def _initialize_rho(progress: Progress, reward: float, duration: float) -> None:
    """Start rho at the first reward, which makes learning invariant to a shift of all rewards.

    A very short first step would overestimate rho, so unequal durations use the rate so far.
    """
    if progress.update_count == 1 or duration != progress.mean_duration:
        total_duration = progress.update_count * progress.mean_duration
        progress.rho += (reward - progress.rho * duration) / total_duration


@jit_inline
def compute_mean_abs_error(progress: Progress, error: float) -> float:
    mean = progress.mean_abs_error
    return mean + (abs(error) - mean) / min(progress.update_count, AVERAGING_WINDOW_STEPS)


@jit_inline
def end_step(progress: Progress, error: float) -> None:
    weight = max(4 / (progress.update_count + 3), 1 / MAX_RHO_WINDOW)
    progress.average_rho += weight * (progress.rho - progress.average_rho)
    progress.mean_abs_error = compute_mean_abs_error(progress, error)
