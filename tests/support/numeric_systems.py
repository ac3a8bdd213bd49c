"""Systems with several numeric fields, each with a heuristic rule as its baseline."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

from support.systems import System


class NumericEnv(gymnasium.Env):
    """A continuing environment whose state is a list of numbers."""

    action_count: int
    initial_state: dict[str, float]

    def __init__(self):
        self.action_space = spaces.Discrete(self.action_count)
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.initial_state),), np.float64)
        self.state_names = list(self.initial_state)

    def sample_transition(self, rng, action, *state):
        """Return the reward and the next state."""
        raise NotImplementedError

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = list(self.initial_state.values())
        return self.state, {}

    def step(self, action):
        reward, self.state = self.sample_transition(self.np_random, action, *self.state)
        return self.state, reward, False, False, {}


class Perishable(NumericEnv):
    """An inventory whose stock expires after three days, and is sold oldest first."""

    action_count = 9
    initial_state = {"old": 0, "middle": 0, "fresh": 0}  # noqa: RUF012
    state_fields = dict.fromkeys(initial_state, 9)

    def sample_transition(self, rng, order, *stock):
        demand = rng.poisson(4)
        unsold_stock = []
        for unit_count in stock:
            unsold_stock.append(max(unit_count - demand, 0))
            demand = max(demand - unit_count, 0)
        sales = sum(stock) - sum(unsold_stock)
        return 5 * sales - 3 * order - unsold_stock[0], [*unsold_stock[1:], int(order)]

    def rule(self, state):
        return min(max(9 - sum(state), 0), 8)


class Reservoir(NumericEnv):
    """A hydroelectric reservoir, which should release water at high prices and never overflow."""

    action_count = 4
    initial_state = {"level": 50.0, "inflow": 3.0, "price": 1.0}  # noqa: RUF012

    def sample_transition(self, rng, action, level, inflow, price):
        outflow = min(3.0 * action, level)
        reward = price * outflow * math.sqrt(0.3 + level / 100)
        inflow = max(0.0, 3 + 0.8 * (inflow - 3) + rng.normal(0, 0.8))
        price = math.exp(0.7 * math.log(price) + rng.normal(0, 0.3))
        return reward, [min(level - outflow + inflow, 100.0), inflow, price]

    def rule(self, state):
        level, _, price = state
        return 3 if level > 95 else 2 if level > 60 and price > 1.1 else 0


class Pump(NumericEnv):
    """A pump whose wear is observed as vibration. A breakdown is rare and expensive."""

    action_count = 3  # full speed, reduced speed, maintenance
    initial_state = {"vibration": 1.0, "load": 0.5, "humidity": 0.5}  # noqa: RUF012

    def sample_transition(self, rng, action, vibration, load, _):
        reward = -15.0
        exogenous_fields = [rng.random(), rng.random()]
        if action < 2:
            speed = (1.0, 0.6)[action]
            reward = 4 * speed * load
            if rng.random() > 0.0005 * speed * vibration**3:
                wear = rng.gamma(2, 0.04 * speed**2 * (0.5 + load))
                return reward, [vibration + wear, *exogenous_fields]
            reward -= 80
        return reward, [1.0, *exogenous_fields]

    def rule(self, state):
        return 2 if state[0] > 3 else 0


class EightQueues(NumericEnv):
    """Routing to eight queues, which is too many fields for grid planning."""

    action_count = 8
    initial_state = {f"queue_{index}": 0 for index in range(8)}  # noqa: RUF012
    state_fields = dict.fromkeys(initial_state, "count")

    def sample_transition(self, rng, action, *lengths):
        departures = (rng.random(8) < 0.1).tolist()
        next_lengths = [
            max(length - departure, 0)
            for length, departure in zip(lengths, departures, strict=True)
        ]
        next_lengths[action] = min(next_lengths[action] + (rng.random() < 0.6), 30)
        return -sum(lengths), next_lengths

    def rule(self, state):
        return state.index(min(state))


class Cooling(NumericEnv):
    """Two thermally coupled rooms that share one chiller, under a daily solar load."""

    action_count = 3
    initial_state = {"east": 24.0, "west": 24.0, "hour": 0.0}  # noqa: RUF012
    state_fields = {"hour": {"period": 24}}  # noqa: RUF012

    def sample_transition(self, rng, action, east, west, hour):
        def compute_next_temperature(temperature, neighbor_temperature, peak_hour, is_cooled):
            solar_load = max(0.0, math.cos((hour - peak_hour) / 24 * math.tau))
            return (
                temperature
                + 0.05 * (neighbor_temperature - temperature)
                + 0.02 * (27 - temperature)
                + 0.5 * solar_load
                - 1.2 * is_cooled
            )

        cost = (action > 0) * (0.6 if 12 <= hour < 20 else 0.2)
        cost += max(east - 25, 0) ** 2 + max(west - 25, 0) ** 2
        temperatures = [
            compute_next_temperature(east, west, peak_hour=10, is_cooled=action == 1),
            compute_next_temperature(west, east, peak_hour=16, is_cooled=action == 2),
        ]
        return -cost, [*(temperatures + rng.normal(0, 0.08, 2)).tolist(), (hour + 0.5) % 24]

    def rule(self, state):
        east, west, _ = state
        return 0 if max(east, west) < 24.3 else 1 + (west > east)


NUMERIC_SYSTEMS = {
    env_class.__name__.lower(): System(f"{__name__}:{env_class.__name__}", rollout_length=60_000)
    for env_class in (Perishable, Reservoir, Pump, EightQueues, Cooling)
}
