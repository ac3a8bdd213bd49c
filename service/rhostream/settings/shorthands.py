"""Expansion of the shorthands `states` and `env` into `state` and `actions`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rhostream.errors import format_value
from rhostream_agents.registry import TILE_CODING_LEARNERS
from rhostream_agents.settings import SettingError, format_suggestion
lazy from rhostream_envs.errors import EnvError

# Gymnasium is slow to import, and most services and sources never need it.
lazy from rhostream_envs.introspection import describe_actions, describe_state
lazy from rhostream_envs.loading import make_env


def expand_shorthands(raw_settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `raw_settings` expanded. A simulator's path is relative to `base_directory`."""
    for key, expected_type, description in (
        ("algorithm", str, "a string"),
        ("env", str, "a string"),
        ("env_args", Mapping, "a table"),
        ("state", Mapping, "a table of fields"),
    ):
        if key in raw_settings and not isinstance(raw_settings[key], expected_type):
            raise SettingError(
                f"{key}: must be {description}, not {format_value(raw_settings[key])}"
            )
    if "states" in raw_settings:
        if "state" in raw_settings or "env" in raw_settings:
            raise SettingError("states: cannot be combined with state or env")
        raw_settings["state"] = {"state": raw_settings.pop("states")}
    if raw_settings.get("algorithm") == "model-based" and "state" in raw_settings:
        raw_settings["state"] = {
            name: _convert_tiles_to_bins(field) for name, field in raw_settings["state"].items()
        }
    if "env" in raw_settings:
        spaces = _extract_env_spaces(raw_settings, base_directory)
        return raw_settings | spaces
    for key, hint in (
        ("state", "state.FIELD, states (1 if there is no state)"),
        ("actions", "actions"),
    ):
        if key not in raw_settings:
            typos = [
                other_key
                for other_key in raw_settings
                if format_suggestion(other_key, [key, "env"])
            ]
            typo_hint = f" ({typos[0]!r} is not a setting)" if typos and typos[0] != "state" else ""
            raise SettingError(f"{key}: is missing{typo_hint}; set {hint} or env")
    return raw_settings


def _convert_tiles_to_bins(field: Any) -> Any:
    """Rename `tiles` to `bins`: `model-based` uses raw readings, so tiles only affect display."""
    if not isinstance(field, Mapping) or "bins" in field:
        return field
    return {"bins" if key == "tiles" else key: value for key, value in field.items()}


def _extract_env_spaces(raw_settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Pop `env` and `env_args`, and return the simulator's `state` and `actions`.

    Fields that `raw_settings` declares override the simulator's.
    """
    env_name = raw_settings.pop("env")
    declared_fields = raw_settings.get("state", {})
    discretization = "tiles" if raw_settings.get("algorithm") in TILE_CODING_LEARNERS else "bins"
    try:
        env = make_env(
            str(base_directory / env_name) if ".py:" in env_name else env_name,
            **raw_settings.pop("env_args", {}),
        )
        actions = describe_actions(env)
        state = describe_state(env, discretization)
        env.close()
    except EnvError as error:
        raise SettingError(f"env: {error}") from None
    if "actions" in raw_settings:
        raise SettingError("actions: cannot be combined with env, which defines the actions")
    for field in declared_fields.keys() - state.keys():
        raise SettingError(f"state.{field}: {env_name} has only the fields {', '.join(state)}")
    return {"state": state | declared_fields, "actions": actions}
