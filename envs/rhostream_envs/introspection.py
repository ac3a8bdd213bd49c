"""Derives an agent's settings from an environment: its actions, state fields and episodes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rhostream_envs.errors import EnvError
from rhostream_envs.loading import Env, VectorEnvAdapter, unwrap_action_labels
from rhostream_envs.task import Task

DIVISION_COUNT = 8  # bins or tiles per bounded dimension
MAX_FINITE_BOUND = 1e30  # many environments use the largest float32 for infinity
MAX_FIELDS = 64
MAX_PROBE_STEPS = 20_000


class RolloutProperties(NamedTuple):
    is_episodic: bool
    has_durations: bool


def describe_actions(env: Env) -> Any:
    """Return the `actions` setting for `env`: its labels, an integer range or a count."""
    space = env.action_space
    if not isinstance(space, spaces.Discrete):
        kind = "continuous actions" if isinstance(space, spaces.Box) else "actions"
        raise EnvError(
            f"its {kind}, {space}, are not supported: rhostream picks one action from a list, "
            "so wrap the environment to take a Discrete action"
        )
    if labels := _find_attribute(env, "action_labels"):
        return list(labels)
    return _describe_integer_range(space.start, space.n) if space.start else int(space.n)


def describe_state(env: Env, discretization: str) -> dict[str, Any]:
    """Return the `state` setting for `env`.

    `discretization` is "bins" or "tiles", and applies to bounded real-valued fields. An unbounded
    field gets no range.
    """
    fields: dict[str, Any] = {}
    for path, field in _flatten_space(env.observation_space, (), discretization):
        if len(fields) == MAX_FIELDS:
            raise EnvError(f"its observations have more than {MAX_FIELDS} numbers")
        fields[".".join(path) or "state"] = field
    if names := _find_attribute(env, "state_names"):
        fields = dict(zip(names, fields.values(), strict=True))
    for attribute in ("state_labels", "state_fields"):
        fields = fields | (_find_attribute(env, attribute) or {})
    return fields


def probe_random_rollout(env: Env) -> RolloutProperties:
    """Take random actions until an episode ends, for at most `MAX_PROBE_STEPS` steps."""
    if isinstance(env.unwrapped, Task):
        return RolloutProperties(is_episodic=False, has_durations=False)
    vector_env = env.vector_env if isinstance(env, VectorEnvAdapter) else None
    rollout_env: Any = vector_env or unwrap_action_labels(env)
    rollout_env.action_space.seed(0)
    has_durations = False
    try:
        _, info = rollout_env.reset(seed=0)
        for _ in range(MAX_PROBE_STEPS):
            mask = info.get("action_mask")
            if vector_env and mask is not None:
                mask = tuple(np.array([*mask], bool).astype(np.int8))
            action = rollout_env.action_space.sample(mask)
            _, _, terminated, truncated, info = rollout_env.step(action)
            has_durations |= bool(np.any(info.get("duration", 1) != 1))
            if np.any(terminated) or np.any(truncated):
                return RolloutProperties(is_episodic=True, has_durations=has_durations)
    except EnvError:
        raise
    except Exception as error:  # user code may raise any exception
        raise EnvError(
            f"the simulator failed in a trial run: {type(error).__name__}: {error}"
        ) from error
    return RolloutProperties(is_episodic=False, has_durations=has_durations)


def _find_attribute(env: Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def _describe_integer_range(start: Any, count: Any) -> dict[str, int]:
    return {"min": int(start), "max": int(start) + int(count) - 1}


def _flatten_space(
    space: spaces.Space[Any], path: tuple[str, ...], discretization: str
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the field declaration of each scalar in `space`."""
    if isinstance(space, spaces.Discrete):
        yield path, _describe_integer_range(space.start, space.n)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, subspace in items:
            yield from _flatten_space(subspace, (*path, str(key)), discretization)
    elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        for index in np.ndindex(space.shape):
            yield (*path, *map(str, index)), _describe_element(space, index, discretization)
    else:
        raise EnvError(f"observations of the kind {type(space).__name__} are not supported")


def _describe_element(space: Any, index: tuple[int, ...], discretization: str) -> Any:
    if isinstance(space, spaces.MultiBinary):
        return _describe_integer_range(0, 2)
    if isinstance(space, spaces.MultiDiscrete):
        return _describe_integer_range(space.start[index], space.nvec[index])
    if space.dtype == bool:
        return [False, True]
    # str gives the shortest decimal of a float32: 4.8, not 4.800000190734863.
    low, high = float(str(space.low[index])), float(str(space.high[index]))
    is_bounded = space.bounded_below[index] and space.bounded_above[index]
    if not is_bounded or max(-low, high) > MAX_FINITE_BOUND:
        return "count" if np.issubdtype(space.dtype, np.integer) else "reading"
    if np.issubdtype(space.dtype, np.integer) and high - low < 1000:
        return _describe_integer_range(low, high - low + 1)
    if low == high:
        return {"min": low, "max": low + 1, "bins": 1}
    return {"min": low, "max": high, discretization: DIVISION_COUNT}
