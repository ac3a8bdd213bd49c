"""Parsing and validation of one agent's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from rhostream import limits
from rhostream.errors import SettingsError
from rhostream.protocol.topics import validate_agent_name
from rhostream.settings.binding import (
    Binding,
    BindingSettings,
    add_binding_fields,
    parse_action,
    read_binding,
    validate_topic,
)
from rhostream.settings.shorthands import expand_shorthands
from rhostream.spaces.spaces import Spaces, SpacesSettings
from rhostream_agents.agent import AgentConfig
from rhostream_agents.registry import load_learner_class
from rhostream_agents.safety.action_selection import Mode
from rhostream_agents.safety.loss_budget import LossLimit
from rhostream_agents.settings import (
    Flag,
    SettingError,
    Settings,
    Share,
    constrain_integer,
    constrain_number,
    get_fields_by_key,
    parse_settings,
    reject_unknown_keys,
)

DEFAULT_ALGORITHM = "model-based"
DEFAULT_TILED_ALGORITHM = "q-learning"
DEFAULT_DISCOVERY_PREFIX = "homeassistant"
GENERATED_KEYS = {"named_inputs", "meters"}  # keys of the spaces that a binding generates
TABLE_FREE_ALGORITHMS = ("model-based", "random")


class LossPerStep(Settings, frozen=True):
    per_step: Annotated[float, constrain_number(0)]


class CommonSettings(Settings, frozen=True):
    """The settings that every agent accepts, apart from its algorithm and spaces."""

    seed: Annotated[int, constrain_integer(0)] | None = None
    mode: Annotated[Mode, msgspec.Meta(description=f"one of {', '.join(Mode)}")] | None = None
    max_loss: Share | LossPerStep | None = 0.02
    screen_outliers: Flag | None = None
    max_sources: Annotated[int, constrain_integer(1)] = limits.DEFAULT_MAX_SOURCES
    step_timeout: Annotated[float, constrain_number(0.001)] | None = None
    history: Annotated[int, constrain_integer(0, limits.MAX_SEQ)] = limits.DEFAULT_MAX_HISTORY_ROWS
    fallback: Any = None
    home_assistant: Annotated[
        bool | str, msgspec.Meta(description="true, or its discovery prefix")
    ] = False
    accept_loss: Annotated[str, msgspec.Meta(description="the code that was given, in quotes")] = ""


@dataclass(frozen=True)
class AgentSettings:
    """Validated settings. `values` is their storable form, with explicit algorithm and spaces."""

    name: str
    values: dict[str, Any]
    spaces: Spaces
    common: CommonSettings
    config: AgentConfig
    binding: Binding | None
    fallback_action: int | None

    @property
    def discovery_prefix(self) -> str | None:
        return get_discovery_prefix(self.common.home_assistant)

    @property
    def step_seconds(self) -> float | None:
        """The step length in seconds, if the agent is bound to topics."""
        return self.binding.step_seconds if self.binding else None

    @property
    def algorithm(self) -> str:
        return str(self.values["algorithm"])

    @property
    def learning_signature(self) -> list[Any]:
        """The settings that the learned state depends on; a change requires relearning."""
        discount = getattr(self.config.settings, "discount", None)
        return [self.algorithm, self.spaces.fingerprint, discount, self.reward_formula]

    @property
    def reward_formula(self) -> str | None:
        formula = self.spaces.rules.reward
        return None if formula is None else f"{formula.key} = {formula.text}"


def get_discovery_prefix(home_assistant: bool | str | None) -> str | None:
    return DEFAULT_DISCOVERY_PREFIX if home_assistant is True else home_assistant or None


def parse_agent_settings(name: str, table: Any, base_directory: Path = Path()) -> AgentSettings:
    """Validate one agent's `table`. A simulator's path is relative to `base_directory`."""
    validate_agent_name(name)
    if not isinstance(table, Mapping):
        raise SettingsError(f"agents.{name} must be a table, as in [agents.NAME]")
    try:
        return _build_settings(name, expand_shorthands(dict(table), base_directory))
    except SettingError as error:
        raise SettingsError(f"agent {name!r}: {error}") from None


def _build_settings(agent_name: str, raw_settings: dict[str, Any]) -> AgentSettings:
    shared_keys = {
        *get_fields_by_key(SpacesSettings),
        *get_fields_by_key(CommonSettings),
        *get_fields_by_key(BindingSettings),
    }
    spaces = Spaces(add_binding_fields(raw_settings))
    common = parse_settings(CommonSettings, raw_settings)
    binding = read_binding(raw_settings, spaces)
    fallback = (
        None if common.fallback is None else parse_action("fallback", common.fallback, spaces)
    )
    if isinstance(common.home_assistant, str):
        validate_topic("home_assistant", common.home_assistant)
    mode = _resolve_bound_mode(common.mode, binding, spaces) if binding else common.mode
    default_algorithm = DEFAULT_TILED_ALGORITHM if spaces.problem.is_tiled else DEFAULT_ALGORITHM
    learner_type = load_learner_class(algorithm := raw_settings.get("algorithm", default_algorithm))
    valid_keys = {
        "algorithm",
        *shared_keys,
        *get_fields_by_key(learner_type.Settings),
    } - GENERATED_KEYS
    reject_unknown_keys(raw_settings, valid_keys, algorithm)
    if spaces.table_size_error and algorithm not in TABLE_FREE_ALGORITHMS:
        raise SettingError(
            f"{spaces.table_size_error} for {algorithm}, but not for {DEFAULT_ALGORITHM}"
        )
    is_enforced = mode in (None, Mode.GUARDED)
    max_loss = common.max_loss
    learner_settings = parse_settings(learner_type.Settings, raw_settings)
    objective = getattr(learner_settings, "objective", "rate")
    is_per_episode = None if objective is None else objective == "episode"
    if isinstance(max_loss, LossPerStep):
        loss_limit = LossLimit(0.0, max_loss.per_step, is_enforced, is_per_episode)
    else:
        loss_limit = LossLimit(max_loss or 0.0, 0.0, is_enforced, is_per_episode)
    screen_outliers = (
        not getattr(learner_settings, "is_textbook", False)
        if common.screen_outliers is None
        else common.screen_outliers
    )
    config = AgentConfig(
        learner_type,
        spaces.problem,
        learner_settings,
        mode,
        loss_limit,
        common.seed,
        screen_outliers,
    )
    learner_type(spaces.problem, learner_settings)  # the constructor runs its own validation
    space_values = {
        key: value for key, value in spaces.to_settings().items() if key not in GENERATED_KEYS
    }
    stored_values = msgspec.to_builtins(raw_settings | space_values, enc_hook=_to_builtin)
    try:
        msgspec.msgpack.encode(stored_values)
    except (OverflowError, UnicodeError) as error:
        raise SettingError(f"the settings cannot be stored: {error}") from None
    stored_values |= {"algorithm": algorithm}
    return AgentSettings(
        name=agent_name,
        values=stored_values,
        spaces=spaces,
        common=common,
        config=config,
        binding=binding,
        fallback_action=fallback,
    )


def _resolve_bound_mode(mode: Mode | None, binding: Binding, spaces: Spaces) -> Mode | None:
    """Return the mode of a bound agent. Reject unguarded output unless `mode` asks for it."""
    if binding.output is None:
        return Mode.FROZEN if mode == Mode.FROZEN else Mode.SHADOW
    if spaces.rules.baseline is None and mode not in (Mode.LIVE, Mode.FROZEN):
        raise SettingError(
            "output: would let the learner try things out on a real system, unguarded. Write "
            'today\'s rule as a baseline; or, if that is what you want, set mode = "live"'
        )
    return mode


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise SettingError(f"{value!r:.60} cannot be stored as a setting")
