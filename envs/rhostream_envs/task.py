"""The base class of continuing tasks whose dynamics are an explicit list of outcomes."""

import itertools
import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

type State = tuple[int, ...]

MAX_NOISE_FIELDS = 50
MAX_CACHED_PAIRS = 20_000  # state-action pairs whose outcomes are cached


class Outcome(NamedTuple):
    probability: float
    next_state: State
    reward: float
    duration: float = 1.0


class Task(gymnasium.Env[Any, Any], ABC):
    """An environment defined by `outcomes`, which `step` samples and the solver enumerates.

    `fields` maps each state field to a size, a range, or a list of labels for 0, 1, 2 ...
    Internally a state is a tuple of integers. Its observation is a dict, or a bare integer if there
    is one field. `noise` adds that many uniformly random fields to the observation.
    """

    def __init__(
        self, fields: dict[str, int | range | list[str]], actions: Sequence[str], noise: int = 0
    ) -> None:
        check_argument(
            isinstance(noise, int) and 0 <= noise <= MAX_NOISE_FIELDS,
            f"noise must be 0 to {MAX_NOISE_FIELDS}",
        )
        self.noise_field_count = noise
        self.action_labels = list(actions)
        self.state_labels = {
            name: list(field) for name, field in fields.items() if isinstance(field, list)
        }
        self.field_ranges = [_get_field_range(field) for field in fields.values()]
        subspaces: list[tuple[str, spaces.Space[Any]]] = [
            (name, spaces.Discrete(len(values), start=values.start))
            for name, values in zip(fields, self.field_ranges, strict=True)
        ]
        subspaces += [(f"noise_{n + 1}", spaces.Box(0, 1, (), np.float64)) for n in range(noise)]
        self.state_names = [name for name, _ in subspaces]
        self.observation_space = spaces.Dict(subspaces) if len(subspaces) > 1 else subspaces[0][1]
        self.action_space = spaces.Discrete(len(actions))
        self.state: State = next(self.iter_states())
        self._action_indices: dict[Any, int] = {
            key: index for index, label in enumerate(actions) for key in (index, label)
        }
        self._outcome_cache: dict[tuple[State, int], tuple[list[float], list[Outcome]]] = {}
        self._mask_cache: dict[State, NDArray[np.int8]] = {}

    @abstractmethod
    def outcomes(self, state: State, action: int) -> Iterable[Outcome]:
        """Return every outcome of `action`, which is allowed in `state`."""

    def allowed(self, state: State) -> Sequence[int]:
        """Return the actions allowed in `state`. `step` replaces any other with the first."""
        return range(len(self.action_labels))

    def starts(self) -> Sequence[tuple[float, State]]:
        """Return the initial distribution, as (probability, state) pairs."""
        return [(1.0, next(self.iter_states()))]

    def iter_states(self) -> Iterator[State]:
        return itertools.product(*self.field_ranges)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        probabilities, states = zip(*self.starts(), strict=True)
        self.state = states[self.np_random.choice(len(states), p=probabilities)]
        return self._get_observation(), {"action_mask": self._get_action_mask().copy()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        index = self._action_indices.get(action.item() if hasattr(action, "item") else action)
        if index is None:
            raise ValueError(f"action {action!r} is not one of {self.action_labels}")
        key = self.state, index
        if key not in self._outcome_cache:
            if len(self._outcome_cache) == MAX_CACHED_PAIRS:
                self._outcome_cache.clear()
            allowed = self.allowed(self.state)
            all_outcomes = self.outcomes(self.state, index if index in allowed else allowed[0])
            outcomes = [outcome for outcome in all_outcomes if outcome.probability > 0]
            cdf = list(itertools.accumulate(outcome.probability for outcome in outcomes))
            self._outcome_cache[key] = cdf[:-1], outcomes
        cdf, outcomes = self._outcome_cache[key]
        _, self.state, reward, duration = outcomes[bisect(cdf, self.np_random.random())]
        info = {"action_mask": self._get_action_mask().copy(), "duration": duration}
        return self._get_observation(), float(reward), False, False, info

    def _get_observation(self) -> Any:
        if len(self.state_names) == 1:
            return self.state[0]
        noise_count = self.noise_field_count
        noise = self.np_random.random(noise_count).tolist() if noise_count else ()
        return dict(zip(self.state_names, (*self.state, *noise), strict=False))

    def _get_action_mask(self) -> NDArray[np.int8]:
        if self.state not in self._mask_cache:
            mask = self._mask_cache[self.state] = np.zeros(len(self.action_labels), np.int8)
            mask[list(self.allowed(self.state))] = 1
        return self._mask_cache[self.state]


def _get_field_range(field: int | range | list[str]) -> range:
    if isinstance(field, range):
        return field
    return range(field if isinstance(field, int) else len(field))


def check_argument(is_valid: bool, message: str) -> None:
    if not is_valid:
        raise ValueError(message)


def compute_random_walk_step(
    value: int, probability: float, values: range
) -> list[tuple[float, int]]:
    """Return the (probability, next value) pairs of one step of a random walk on `values`.

    The walk moves down or up, each with `probability`, and is clamped at both ends.
    """
    lower, upper = max(value - 1, values[0]), min(value + 1, values[-1])
    return [(probability, lower), (1 - 2 * probability, value), (probability, upper)]


def compute_poisson_pmf(mean: float, max_count: int) -> list[float]:
    """Return the Poisson probabilities of 0 to `max_count`; the last includes the upper tail."""
    probabilities = [math.exp(-mean) * mean**k / math.factorial(k) for k in range(max_count)]
    return [*probabilities, max(0.0, 1 - sum(probabilities))]
