"""Schedules for rates that change during learning: step sizes, epsilon and temperature."""

import math
from typing import Annotated, NamedTuple

from rhostream_agents.jit import jit, jit_inline
from rhostream_agents.settings import (
    SettingError,
    Settings,
    Share,
    constrain_integer,
    constrain_number,
)
from rhostream_agents.transitions import Array


class Decay(Settings, frozen=True):
    """Linear decay from `start` to `end` over the agent's first `steps` transitions."""

    start: Annotated[float, constrain_number(0)]
    end: Annotated[float, constrain_number(0)]
    steps: Annotated[int, constrain_integer(1)]


class Power(Settings, frozen=True):
    """Polynomial decay: `scale * (offset + visits) ** -power`, and at least `min`.

    With a `min` of 0, 1/2 < power <= 1 meets the Robbins-Monro conditions.
    """

    power: Annotated[float, constrain_number(0.01, 2)]
    scale: Annotated[float, constrain_number(1e-12)] = 1.0
    offset: Annotated[float, constrain_number(0)] = 0.0
    min: Annotated[float, constrain_number(0)] = 0.0


Rate = Share | Decay | Power | None


class Schedule(NamedTuple):
    """A `Decay`, a `Power` or a constant, in the single form that kernels accept."""

    start: float = 0.0
    end: float = 0.0
    steps: float = 1.0
    power: float = 0.0  # 0 unless the rate depends on visits
    scale: float = 0.0
    offset: float = 0.0
    max_rate: float = 0.0
    max_visits: float = 0.0  # after `max_visits`, the rate stays at `end`


def build_schedule(key: str, rate: float | Decay | Power, max_rate: float = 1.0) -> Schedule:
    """Convert the setting `key`. Raise SettingError if a bound of `rate` exceeds `max_rate`."""
    for name in ("start", "end", "min"):
        if (value := getattr(rate, name, 0)) > max_rate:
            raise SettingError(
                f"{key}.{name}: must be a number from 0 to {max_rate:g}, not {value}"
            )
    match rate:
        case Decay():
            return Schedule(float(rate.start), float(rate.end), float(rate.steps))
        case Power():
            exponent = math.log(rate.scale / rate.min) / rate.power if rate.min else math.inf
            return Schedule(
                end=float(rate.min),
                power=float(rate.power),
                scale=float(rate.scale),
                offset=float(rate.offset),
                max_rate=float(max_rate),
                max_visits=float(math.exp(min(exponent, 100)) - rate.offset + 1),
            )
    return Schedule(float(rate), float(rate))


@jit_inline
def compute_rate(schedule: Schedule, visits: float, time: float) -> float:
    """Return the rate after `visits` of the item that it applies to, and `time` transitions.

    Both counts include the current transition, so both start at 1.
    """
    if schedule.power == 0:
        if time > schedule.steps:
            return schedule.end
        return schedule.end + (schedule.start - schedule.end) * (1 - (time - 1) / schedule.steps)
    if visits > schedule.max_visits:
        return schedule.end
    count = schedule.offset + visits
    # Exponentiation takes as long as the rest of a learning step, so avoid it where possible.
    rate: float = schedule.scale * (1 / count if schedule.power == 1 else count**-schedule.power)
    return min(max(rate, schedule.end), schedule.max_rate)


@jit
def fill_rates(schedule: Schedule, visits: Array, time: int, rates: Array) -> None:
    """Write the rate for the next visit of each row into `rates`."""
    for row in range(len(visits)):
        rates[row] = compute_rate(schedule, visits[row] + 1, time)
