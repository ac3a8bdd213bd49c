"""Exposing sb3-contrib's `action_masks()` method as `info["action_mask"]`.

That method takes no argument, may be on any wrapper, and returns a true value for each action that
is valid in the current state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from rhostream_envs.errors import EnvError

METHOD_NAME = "action_masks"


def has_mask_method(env: gymnasium.Env[Any, Any]) -> bool:
    return env.has_wrapper_attr(METHOD_NAME) and callable(env.get_wrapper_attr(METHOD_NAME))


def expose_masks(env: gymnasium.Env[Any, Any]) -> None:
    """Patch `reset` and `step` in place, if `env` has an `action_masks` method."""
    if has_mask_method(env):
        _patch_methods(env, _add_mask)


def expose_vector_masks(vector_env: VectorEnv[Any, Any, Any]) -> None:
    base_env: Any = vector_env.unwrapped
    if callable(getattr(base_env, METHOD_NAME, None)):
        _patch_methods(base_env, _add_vector_masks)
    elif hasattr(base_env, "envs"):
        for env in base_env.envs:
            expose_masks(env)
    elif hasattr(base_env, "call") and all(base_env.call("has_wrapper_attr", METHOD_NAME)):
        _patch_methods(base_env, _add_vector_masks)


type _AddMask = Callable[[Any, tuple[Any, ...]], dict[str, Any]]


def _patch_methods(env: Any, add_mask: _AddMask) -> None:
    for name in ("reset", "step"):
        vars(env)[name] = partial(_call_with_mask, env, getattr(env, name), add_mask)


def _call_with_mask(
    env: Any, method: Callable[..., Any], add_mask: _AddMask, /, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    result = method(*args, **kwargs)
    return *result[:-1], result[-1] | add_mask(env, result)


def _add_mask(env: Any, result: tuple[Any, ...]) -> dict[str, Any]:
    # sb3-contrib never calls the method in a terminal state, so it may fail there.
    if len(result) > 2 and result[2]:
        return {}
    masks = _merge_masks(env.get_wrapper_attr(METHOD_NAME)(), result[-1], 1, env.action_space)
    is_truncated = len(result) > 2 and result[3]
    return {} if is_truncated and not masks.any() else {"action_mask": masks[0]}


def _add_vector_masks(vector_env: Any, result: tuple[Any, ...]) -> dict[str, Any]:
    method = getattr(vector_env, METHOD_NAME, None)
    raw_masks = method() if callable(method) else vector_env.call(METHOD_NAME)
    masks = _merge_masks(raw_masks, result[-1], vector_env.num_envs, vector_env.single_action_space)
    return {"action_mask": masks, "_action_mask": masks.any(axis=1)}


def _merge_masks(raw_masks: Any, info: dict[str, Any], env_count: int, action_space: Any) -> Any:
    """Return an int8 row per environment, intersected with the `info` mask unless disjoint."""
    masks = np.asarray(raw_masks).astype(bool)
    action_count = getattr(action_space, "n", None)
    if action_count is not None and masks.size != env_count * action_count:
        raise EnvError(
            f"the simulator's {METHOD_NAME}() must return an entry for each of its "
            f"{action_count} actions, not {raw_masks!r}"
        )
    masks = masks.reshape(env_count, -1)
    if np.size(info.get("action_mask", ())) == masks.size:
        intersection = masks & np.reshape(info["action_mask"], masks.shape).astype(bool)
        masks = np.where(intersection.any(axis=1, keepdims=True), intersection, masks)
    return masks.astype(np.int8)
