"""Copies a simulator's observations, and converts its rewards and action masks to standard types.

Gymnasium lets a simulator mutate its observation, and return its reward and mask in any type.
Without normalization, a stored state would alias the next state, and the mask [1, 0] could be read
as a list of actions.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from rhostream_envs.errors import EnvError


def normalize_outputs(env: gymnasium.Env[Any, Any]) -> None:
    """Patch `reset` and `step` in place; a wrapper would hide the class and attributes of `env`."""
    vars(env).update(
        reset=partial(_call_reset, env, env.reset), step=partial(_call_step, env, env.step)
    )


def _call_reset(
    env: Any, reset: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    result = reset(*args, **kwargs)
    _validate_result(result, 2, "reset must return (observation, info)")
    observation, info = result
    return copy.deepcopy(observation), _normalize_mask(env, info)


def _call_step(
    env: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    result = step(*args, **kwargs)
    _validate_result(
        result, 5, "step must return (observation, reward, terminated, truncated, info)"
    )
    observation, reward, terminated, truncated, info = result
    if isinstance(reward, SupportsFloat) and np.size(reward) == 1:  # type: ignore[arg-type]
        reward = float(np.asarray(reward).item())
    return copy.deepcopy(observation), reward, terminated, truncated, _normalize_mask(env, info)


def _validate_result(result: Any, expected_length: int, requirement: str) -> None:
    has_expected_length = isinstance(result, tuple | list) and len(result) == expected_length
    if not has_expected_length or not isinstance(result[-1], dict):
        raise EnvError(f"the simulator's {requirement}, as in Gymnasium")


def _normalize_mask(env: Any, info: dict[str, Any]) -> dict[str, Any]:
    """Return `info` with its action mask, if any, as an int8 array."""
    action_count = getattr(env.action_space, "n", None)
    if info.get("action_mask") is None or action_count is None:
        return info
    mask = np.asarray(info["action_mask"])
    if mask.shape != (action_count,):
        raise EnvError(
            f"the simulator's action_mask must have an entry for each of its {action_count} "
            f"actions, not {info['action_mask']!r}"
        )
    return info | {"action_mask": mask.astype(bool).astype(np.int8)}
