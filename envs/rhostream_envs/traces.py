"""Hourly weather, prices and loads: read from a file, or generated."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rhostream_envs.errors import EnvError
from rhostream_envs.model import Array

type Trace = dict[str, Array]

WEATHER_COLUMNS = ("outside_c", "sun_w_m2", "spot_eur_kwh")
HOUSEHOLD_COLUMNS = ("load_kwh", "solar_kwh", "price_usd_kwh")
HOURS_PER_DAY = 24
HOURS_PER_YEAR = 8760


def read_trace(path: str, columns: Sequence[str]) -> Trace:
    """Read `columns` from a CSV file that has one row per hour, and only complete days."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        rows = []
        if missing_columns := [name for name in columns if name not in (reader.fieldnames or ())]:
            raise EnvError(f"the trace {path} lacks the columns {', '.join(missing_columns)}")
        for row in reader:
            try:
                rows.append(np.asarray_chkfinite([row[name] for name in columns], float))
            except ValueError, TypeError:
                reason = f"{', '.join(columns)} must each be a number"
                raise EnvError(f"the trace {path}, line {reader.line_num}: {reason}") from None
    if not rows or len(rows) % HOURS_PER_DAY:
        raise EnvError(f"the trace {path} has {len(rows)} rows; it needs 24 for each day")
    return dict(zip(columns, np.array(rows).T, strict=True))


def generate_weather_trace(rng: np.random.Generator) -> Trace:
    """Generate a year of temperate weather and spot prices, from 1 January."""
    annual_cycle = _make_cosine(HOURS_PER_YEAR, peak_hour=200 * HOURS_PER_DAY)
    daily_cycle = _make_cosine(HOURS_PER_DAY, peak_hour=15)
    temperature = 10.5 + 7.5 * annual_cycle + 2.5 * daily_cycle + 3 * _sample_ar1_noise(rng, 72)
    price_cycle = _make_cosine(12, peak_hour=7.5) - _make_cosine(HOURS_PER_DAY, peak_hour=3)
    price = 0.04 + 0.008 * price_cycle + 0.012 * _sample_ar1_noise(rng, 30)
    irradiance = 800 * _sample_relative_irradiance(rng)
    return dict(zip(WEATHER_COLUMNS, (temperature, irradiance, price), strict=True))


def generate_household_trace(rng: np.random.Generator) -> Trace:
    """Generate a year of load, solar yield and prices, with a peak price in the evening."""
    hour = np.arange(HOURS_PER_YEAR) % HOURS_PER_DAY
    daily_cycle = _make_cosine(HOURS_PER_DAY, peak_hour=19)
    load = np.exp(0.35 * daily_cycle + 0.5 * _sample_ar1_noise(rng, 3))
    solar_yield = 4.5 * _sample_relative_irradiance(rng)
    price = np.where((hour >= 16) & (hour < 21), 0.5, 0.22)
    return dict(zip(HOUSEHOLD_COLUMNS, (load, solar_yield, price), strict=True))


def _make_cosine(period_hours: float, peak_hour: float) -> Array:
    return np.cos(math.tau * (np.arange(HOURS_PER_YEAR) - peak_hour) / period_hours)


def _sample_ar1_noise(rng: np.random.Generator, correlation_hours: float) -> Array:
    """Sample a year of a first-order autoregressive process with unit variance."""
    decay = math.exp(-1 / correlation_hours)
    series = rng.normal(size=HOURS_PER_YEAR)
    for hour in range(1, HOURS_PER_YEAR):
        series[hour] = decay * series[hour - 1] + math.sqrt(1 - decay**2) * series[hour]
    return series


def _sample_relative_irradiance(rng: np.random.Generator) -> Array:
    daily_cycle = _make_cosine(HOURS_PER_DAY, peak_hour=12.5)
    annual_cycle = _make_cosine(HOURS_PER_YEAR, peak_hour=172 * HOURS_PER_DAY)
    elevation = np.maximum(0.65 * daily_cycle + 0.3 * annual_cycle + 0.05, 0)
    return np.asarray(elevation * np.clip(0.65 + 0.3 * _sample_ar1_noise(rng, 20), 0.1, 1))
