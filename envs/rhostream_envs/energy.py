"""A heat pump and a home battery, driven by traces of weather, load and prices."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from rhostream_envs import traces
from rhostream_envs.task import check_argument
from rhostream_envs.traces import HOURS_PER_DAY, HOUSEHOLD_COLUMNS, WEATHER_COLUMNS

TIME_OF_USE_FORMULA = "(0.12 if hour < 6 else 0.45 if 16 <= hour < 21 else 0.25)"


def make_reading_space(names: list[str]) -> spaces.Dict:
    return spaces.Dict([(name, spaces.Box(-np.inf, np.inf, (), np.float64)) for name in names])


class House(gymnasium.Env[Any, Any]):
    """Heat a house with a heat pump, every 15 minutes, as weather and prices change."""

    POWER_FRACTIONS = (0.0, 0.5, 1.0)
    HEATING_KW = 8.0
    STEP_HOURS = 0.25
    START_HOUR = 273 * HOURS_PER_DAY  # 1 October
    MIN_COMFORT_C, MAX_COMFORT_C = 20, 24
    SETPOINT_C = 20.3
    action_labels = ("off", "half", "full")
    state_fields: ClassVar = {"hour": {"period": 24}}

    def __init__(self, tariff: str = "time-of-use", trace: str | None = None) -> None:
        check_argument(tariff in ("time-of-use", "spot"), "tariff must be time-of-use or spot")
        self._has_spot_tariff = tariff == "spot"
        self._file_trace = None if trace is None else traces.read_trace(trace, WEATHER_COLUMNS)
        self.discomfort_cost = 0.1 if self._has_spot_tariff else 0.2  # per degree and step
        self.action_space = spaces.Discrete(len(self.POWER_FRACTIONS))
        self.observation_space = make_reading_space(
            ["room", "outside", "hour", *["price"] * self._has_spot_tariff]
        )
        price = "price" if self._has_spot_tariff else TIME_OF_USE_FORMULA
        self.cost_formula = (
            f"{price} * ((action == 'half') + 2 * (action == 'full')) / (3 + 0.08 * outside) + "
            f"{self.discomfort_cost} "
            f"* max(0, {self.MIN_COMFORT_C} - room, room - {self.MAX_COMFORT_C})"
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        trace = self._file_trace or traces.generate_weather_trace(self.np_random)
        hour_count = len(trace["outside_c"])
        hours = np.arange(0, hour_count, self.STEP_HOURS)
        self._outside_temperatures, self._irradiances = (
            np.interp(hours, np.arange(hour_count), trace[name], period=hour_count).tolist()
            for name in ("outside_c", "sun_w_m2")
        )
        if self._has_spot_tariff:
            prices = trace["spot_eur_kwh"][hours.astype(int)] + 0.05
        else:
            hour_of_day = hours % HOURS_PER_DAY
            is_peak = (hour_of_day >= 16) & (hour_of_day < 21)
            prices = np.select([hour_of_day < 6, is_peak], [0.12, 0.45], 0.25)
        self._prices = prices.tolist()
        self._step_index = int(self.START_HOUR / self.STEP_HOURS) % len(hours)
        self._room_temperature = 21.0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        temperature = self._room_temperature
        deviation = max(0, self.MIN_COMFORT_C - temperature, temperature - self.MAX_COMFORT_C)
        cost = self.price * self.compute_energy_kwh(action) + self.discomfort_cost * deviation
        self._room_temperature = self._advance_temperature(self.POWER_FRACTIONS[action])
        self._step_index = (self._step_index + 1) % len(self._prices)
        return self._get_observation(), -cost, False, False, {}

    def _advance_temperature(self, power_fraction: float) -> float:
        """Return the room's measured temperature after one step at `power_fraction`."""
        temperature = self._room_temperature
        outside_temperature = self._outside_temperatures[self._step_index]
        heating_rate = (outside_temperature - temperature) / 40 + 0.9 * power_fraction
        heating_rate += 0.0003 * self._irradiances[self._step_index]
        noise = self.np_random.normal(0, 0.02)
        return float(temperature + (self.STEP_HOURS * heating_rate + noise))

    @property
    def price(self) -> float:
        return float(self._prices[self._step_index])

    def compute_energy_kwh(self, action: int) -> float:
        """Return the electricity, in kWh, that `action` would consume in the current step."""
        heat_kwh = self.HEATING_KW * self.STEP_HOURS * self.POWER_FRACTIONS[action]
        return float(heat_kwh / (3 + 0.08 * self._outside_temperatures[self._step_index]))

    def _get_observation(self) -> dict[str, float]:
        state = {
            "room": self._room_temperature,
            "outside": self._outside_temperatures[self._step_index],
            "hour": self._step_index * self.STEP_HOURS % HOURS_PER_DAY,
        }
        return state | {"price": self._prices[self._step_index]} if self._has_spot_tariff else state

    def rule(self, state: Any) -> int:
        """Heat at full power below the setpoint, as a thermostat does."""
        return self.POWER_FRACTIONS.index(1 if state["room"] < self.SETPOINT_C else 0)


class HomeBattery(gymnasium.Env[Any, Any]):
    """Charge or discharge the battery of a home with solar panels, every hour."""

    CHARGE_DELTAS_KWH = (-2.0, -0.8, 0.0, 0.8, 2.0)
    CAPACITY_KWH = 6.4
    EFFICIENCY = 0.95
    EXPORT_PRICE = 0.05
    action_labels = ("discharge-fast", "discharge", "hold", "charge", "charge-fast")
    state_fields: ClassVar = {"hour": {"period": 24}}

    def __init__(self, trace: str | None = None) -> None:
        self._file_trace = None if trace is None else traces.read_trace(trace, HOUSEHOLD_COLUMNS)
        self.action_space = spaces.Discrete(len(self.CHARGE_DELTAS_KWH))
        self.observation_space = make_reading_space(["charge", "net_load", "price", "hour"])
        delta = "(next.charge - charge)"
        grid_import = f"(net_load + max({delta} / {self.EFFICIENCY}, {delta} * {self.EFFICIENCY}))"
        self.cost_formula = f"max(price * {grid_import}, {self.EXPORT_PRICE} * {grid_import})"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        trace = self._file_trace or traces.generate_household_trace(self.np_random)
        self._net_loads = (trace["load_kwh"] - trace["solar_kwh"]).tolist()
        self._prices = trace["price_usd_kwh"].tolist()
        self._step_index = 0
        self._charge = 0.0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        index = self._step_index
        charge = min(max(self._charge + self.CHARGE_DELTAS_KWH[action], 0.0), self.CAPACITY_KWH)
        delta = charge - self._charge
        grid_import = self._net_loads[index] + max(delta / self.EFFICIENCY, delta * self.EFFICIENCY)
        cost = grid_import * (self._prices[index] if grid_import > 0 else self.EXPORT_PRICE)
        self._step_index = (index + 1) % len(self._prices)
        self._charge = charge
        return self._get_observation(), -cost, False, False, {}

    def _get_observation(self) -> dict[str, float]:
        return {
            "charge": self._charge,
            "net_load": self._net_loads[self._step_index],
            "price": self._prices[self._step_index],
            "hour": float(self._step_index % HOURS_PER_DAY),
        }

    def rule(self, state: Any) -> int:
        """Choose the charge delta that best cancels the net load (load minus solar yield)."""
        residuals = [abs(state["net_load"] + delta) for delta in self.CHARGE_DELTAS_KWH]
        return residuals.index(min(residuals))
