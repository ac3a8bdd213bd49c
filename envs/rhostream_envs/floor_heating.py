"""A house with floor heating, whose slab and walls store heat that no sensor measures."""

from typing import Any

import numpy as np

from rhostream_envs.energy import House, make_reading_space

HEAT_CAPACITIES_KWH_PER_K = np.array([3.0, 12.0, 25.0])  # air, slab, walls
INITIAL_TEMPERATURES = (21.0, 21.5, 20.5)
# Thermal conductances, in kW/K.
SLAB_TO_AIR = 1.2
AIR_TO_WALLS = 1.5
WALLS_TO_OUTSIDE = 0.15
AIR_TO_OUTSIDE = 0.08

INTERNAL_GAIN_KW = 0.4
SOLAR_GAIN_KW_PER_W_M2 = 0.003
GAIN_NOISE_KW = 0.08
GAIN_NOISE_AUTOCORRELATION = 0.9
SENSOR_NOISE_C = 0.03


class FloorHeating(House):
    """Heat a house through its floor, every 15 minutes. The room responds over hours."""

    HEATING_KW = 9.0

    def __init__(self, tariff: str = "spot", trace: str | None = None) -> None:
        super().__init__(tariff, trace)
        self.discomfort_cost = 0.2
        self.observation_space = make_reading_space(["room", "outside", "price", "hour"])
        self.cost_formula = (
            f"price * {self.HEATING_KW * self.STEP_HOURS} "
            "* (0.5 * (action == 'half') + (action == 'full')) / (3 + 0.08 * outside) + "
            f"{self.discomfort_cost} "
            f"* max(0, {self.MIN_COMFORT_C} - room, room - {self.MAX_COMFORT_C})"
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._temperatures = np.array(INITIAL_TEMPERATURES)
        self._gain_noise = 0.0
        return super().reset(seed=seed)

    def _advance_temperature(self, power_fraction: float) -> float:
        air, slab, walls = self._temperatures
        outside = self._outside_temperatures[self._step_index]
        gain_innovation, sensor_error = self.np_random.normal(0, [GAIN_NOISE_KW, SENSOR_NOISE_C])
        self._gain_noise = GAIN_NOISE_AUTOCORRELATION * self._gain_noise + gain_innovation
        solar_gain = SOLAR_GAIN_KW_PER_W_M2 * self._irradiances[self._step_index]
        heat_gain = INTERNAL_GAIN_KW + solar_gain + self._gain_noise
        slab_flow = SLAB_TO_AIR * (slab - air)
        wall_flow = AIR_TO_WALLS * (air - walls)
        net_heat_flows = [
            slab_flow + heat_gain - wall_flow - AIR_TO_OUTSIDE * (air - outside),
            self.HEATING_KW * power_fraction - slab_flow,
            wall_flow - WALLS_TO_OUTSIDE * (walls - outside),
        ]
        self._temperatures += self.STEP_HOURS * np.array(net_heat_flows) / HEAT_CAPACITIES_KWH_PER_K
        return round(float(self._temperatures[0] + sensor_error), 1)

    def _get_observation(self) -> dict[str, float]:
        state = super()._get_observation() | {"price": self.price}
        return {name: state[name] for name in ("room", "outside", "price", "hour")}
