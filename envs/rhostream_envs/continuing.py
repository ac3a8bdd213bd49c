"""Continuing (non-episodic) variants of Gymnasium's Taxi and Pendulum."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text.taxi import TaxiEnv

from rhostream_envs.task import Outcome, State, Task


class EndlessTaxi(Task):
    """Gymnasium's Taxi, where each delivery brings a new passenger at once."""

    def __init__(self) -> None:
        self._taxi: Any = TaxiEnv()
        actions = ["south", "north", "east", "west", "pick-up", "drop-off"]
        super().__init__({"state": len(self._taxi.P)}, actions)

    def starts(self) -> Sequence[tuple[float, State]]:
        distribution = enumerate(self._taxi.initial_state_distrib.tolist())
        return [(probability, (state,)) for state, probability in distribution if probability]

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        ((_, next_state, reward, is_delivered),) = self._taxi.P[state[0]][action]
        if not is_delivered:
            yield Outcome(1, (next_state,), reward)
            return
        row, column, *_ = self._taxi.decode(next_state)
        trips = list(permutations(range(len(self._taxi.locs)), 2))
        for trip in trips:
            yield Outcome(1 / len(trips), (self._taxi.encode(row, column, *trip),), reward)


class SwingUp(gymnasium.Env[Any, Any]):
    """Swing a pendulum up and hold it there, though it is sometimes knocked away."""

    TORQUES = (-2.0, 0.0, 2.0)
    MAX_SPEED = 8.0
    STEP_SECONDS = 0.05
    DISTURBANCE_PROBABILITY = 0.005
    action_labels = ("left", "idle", "right")
    state_fields: ClassVar = {"angle": {"period": math.tau}}

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(len(self.TORQUES))
        angle_space = spaces.Box(-math.pi, math.pi, (), np.float64)
        speed_space = spaces.Box(-self.MAX_SPEED, self.MAX_SPEED, (), np.float64)
        self.observation_space = spaces.Dict([("angle", angle_space), ("speed", speed_space)])
        self._angle = self._speed = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._randomize_state()
        return {"angle": self._angle, "speed": self._speed}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        torque = self.TORQUES[action]
        cost = self._angle**2 + 0.1 * self._speed**2 + 0.001 * torque**2
        # Pendulum-v1's equation, for its gravity of 10 and its unit mass and length.
        speed = self._speed + (15 * math.sin(self._angle) + 3 * torque) * self.STEP_SECONDS
        self._speed = min(max(speed, -self.MAX_SPEED), self.MAX_SPEED)
        self._angle = math.remainder(self._angle + self._speed * self.STEP_SECONDS, math.tau)
        if self.np_random.random() < self.DISTURBANCE_PROBABILITY:
            self._randomize_state()
        return {"angle": self._angle, "speed": self._speed}, -cost, False, False, {}

    def _randomize_state(self) -> None:
        self._angle, self._speed = self.np_random.uniform((-math.pi, -1), (math.pi, 1)).tolist()

    def rule(self, state: Any) -> int:
        """Apply no torque."""
        return self.TORQUES.index(0)
