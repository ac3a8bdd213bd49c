"""The settings that bind an agent to a system's existing topics: ticks, inputs and output."""

import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
import orjson

from rhostream.errors import format_value
from rhostream.spaces.formulas import Formula, LabelEncoder
from rhostream.spaces.rules import LAST_ACTION, get_labels
from rhostream.spaces.spaces import Spaces
from rhostream_agents.settings import (
    Flag,
    SettingError,
    Settings,
    constrain_number,
    format_suggestion,
    parse_settings,
    parse_value,
)

EXECUTED_INPUT = "executed"  # the input that reports the executed action
HOLD_TICKS_FIELD = "held"  # the field that counts the remaining ticks of a `hold`
MIN_TICK_SECONDS = 0.001
MAX_INPUTS = 64
MAX_TOPIC_BYTES = 1024
SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_TERM = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|min|m|h|d)\s*", re.ASCII | re.IGNORECASE)

_Duration = Annotated[
    str, msgspec.Meta(description='a time in quotes, such as "15m", "0.2s" or "1h"')
]
_Text = Annotated[str, msgspec.Meta(description="text in quotes")]
_Number = Annotated[float, constrain_number()]
_Range = Annotated[tuple[float, float], msgspec.Meta(description="[low, high]")]
_Table = Annotated[dict[Any, Any], msgspec.Meta(description="a table")]
_ClockUnit = Annotated[
    Literal["hour", "weekday", "day", "month"],
    msgspec.Meta(description='"hour", "weekday", "day" or "month"'),
]


# Stored checksums (`Binding.signature`) cover the reprs of Sensor, Clock and Derived, so the names
# of these classes are part of the stored format.
class Sensor(Settings, frozen=True):
    topic: _Text
    path: _Text | None = None
    valid: _Range | None = None
    timeout: _Duration | None = None
    scale: _Number = 1.0
    counter: Flag = False
    values: _Table | None = None
    where: _Table | None = None
    # Only `replay` uses these, to read a recorded sensor history.
    entity: _Text | None = None
    entity_scale: _Number | None = None


class Clock(Settings, frozen=True):
    clock: _ClockUnit
    zone: _Text | None = None


class Derived(Settings, frozen=True):
    formula: _Text
    valid: _Range | None = None


class OutputSettings(Settings, frozen=True):
    topic: _Text
    payloads: _Table | None = None
    retain: Flag = False
    on_change: Flag = False


class BindingSettings(Settings, frozen=True):
    every: _Duration | None = None
    inputs: _Table | None = None
    output: OutputSettings | None = None
    hold: _Table | None = None


@dataclass(frozen=True)
class Binding:
    """The validated form of `BindingSettings`."""

    step_seconds: float
    sensors: dict[str, Sensor]  # including EXECUTED_INPUT, if declared
    timeouts: dict[str, float]  # seconds; other sensors' timeouts follow their report intervals
    clocks: dict[str, Clock]
    derived_inputs: dict[str, tuple[Formula, Derived]]  # in dependency order
    counter_inputs: frozenset[str]  # counters, and the inputs that are derived from counters
    output: OutputSettings | None
    payloads: list[bytes]  # by action index; empty without an output
    sensor_checksums: dict[str, int]  # by sensor name; see `_checksum_sensor`
    hold_seconds: list[float]  # by action index
    signature: int  # a checksum of the settings that determine a tick's values

    @property
    def topics(self) -> set[str]:
        return {sensor.topic for sensor in self.sensors.values()}


def parse_duration(key: str, text: Any) -> float:
    """Parse a duration such as "1h30m" into seconds. `key` is for error messages."""
    text = parse_value(key, text, _Duration)
    if not text or _DURATION_TERM.sub("", text):
        raise SettingError(
            f'{key}: {format_value(text)} is not a time such as "15m", "0.2s" or "1h"'
        )
    return sum(
        float(amount) * SECONDS_PER_UNIT[unit.lower()]
        for amount, unit in _DURATION_TERM.findall(text)
    )


def add_binding_fields(raw_settings: dict[str, Any]) -> dict[str, Any]:
    """Return `raw_settings` with the state fields and input names that the binding adds."""
    settings = parse_settings(BindingSettings, raw_settings)
    if settings.every is None:
        for key in ("inputs", "output", "hold"):
            if raw_settings.get(key) is not None:
                problem = 'needs the time between two decisions, as in every = "15m"'
                raise SettingError(f"{key}: {problem}")
        return raw_settings
    inputs = _read_inputs(settings)
    state = dict(raw_settings["state"])
    hold_seconds = [
        parse_duration(f"hold.{label}", duration)
        for label, duration in (settings.hold or {}).items()
    ]
    if max(hold_seconds, default=0) > parse_duration("every", settings.every):
        # The planner needs these fields to foresee that switching starts a hold.
        state |= {LAST_ACTION: raw_settings["actions"], HOLD_TICKS_FIELD: "count"}
    non_state_inputs = [
        name for name in (*inputs, LAST_ACTION) if name != EXECUTED_INPUT and name not in state
    ]
    return raw_settings | {
        "state": state,
        "named_inputs": non_state_inputs,
        "meters": _find_counter_inputs(inputs),
    }


def _find_counter_inputs(inputs: Mapping[str, Sensor | Clock | Derived]) -> list[str]:
    """Return the names of counters, and of the inputs that are derived from counters.

    In a cost, such an input is the increase over the current step; in a state, over the previous
    step.
    """
    names = {name for name, spec in inputs.items() if isinstance(spec, Sensor) and spec.counter}
    formulas = {name: spec.formula for name, spec in inputs.items() if isinstance(spec, Derived)}
    for _ in formulas:
        names |= {name for name, text in formulas.items() if names & {*re.findall(r"\w+", text)}}
    return sorted(names)


def _read_inputs(settings: BindingSettings) -> dict[str, Sensor | Clock | Derived]:
    if len(settings.inputs or ()) > MAX_INPUTS:
        raise SettingError(f"inputs: there may be at most {MAX_INPUTS}")
    inputs = {}
    for name, table in (settings.inputs or {}).items():
        if name in (LAST_ACTION, HOLD_TICKS_FIELD, "action", "next"):
            hint = f"; what really ran is inputs.{EXECUTED_INPUT}" * (
                name in (LAST_ACTION, "action")
            )
            raise SettingError(f"inputs.{name}: that name is taken{hint}")
        inputs[str(name)] = parse_value(f"inputs.{name}", table, Sensor | Clock | Derived | None)
    return inputs


def read_binding(raw_settings: Mapping[str, Any], spaces: Spaces) -> Binding | None:
    settings = parse_settings(BindingSettings, raw_settings)
    if settings.every is None:
        return None
    if (step_seconds := parse_duration("every", settings.every)) < MIN_TICK_SECONDS:
        raise SettingError('every: must be at least "1ms"')
    inputs = _read_inputs(settings)
    for name, field in spaces.fields.items():
        if name not in (*inputs, LAST_ACTION, HOLD_TICKS_FIELD) and getattr(field, "size", 0) != 1:
            hint = format_suggestion(name, inputs)
            raise SettingError(f"state.{name}: has no input of its name{hint}; add inputs.{name}")
    sensors = {name: spec for name, spec in inputs.items() if isinstance(spec, Sensor)}
    for name, spec in inputs.items():
        _validate_input(f"inputs.{name}", spec)
    if EXECUTED_INPUT in inputs.keys() - sensors.keys() or EXECUTED_INPUT in spaces.fields:
        raise SettingError(
            f"inputs.{EXECUTED_INPUT}: must be a topic; in a state, it is {LAST_ACTION}"
        )
    for label in (
        (sensors[EXECUTED_INPUT].values or {}).values() if EXECUTED_INPUT in sensors else ()
    ):
        parse_action(f"inputs.{EXECUTED_INPUT}.values", label, spaces)
    if spaces.rules.reward is None:
        raise SettingError("every: needs a formula for the cost or the reward")
    if not (settings.output or EXECUTED_INPUT in sensors or spaces.rules.baseline):
        raise SettingError(
            f"output: is missing, so it only watches; then it needs inputs.{EXECUTED_INPUT} or a "
            "baseline, to know what ran"
        )
    derived_inputs = _compile_derived_inputs(inputs, spaces)
    hold_seconds = [0.0] * spaces.actions.size
    for label, duration in (settings.hold or {}).items():
        hold_seconds[parse_action("hold", label, spaces)] = parse_duration(
            f"hold.{label}", duration
        )
    return Binding(
        step_seconds=step_seconds,
        sensors=sensors,
        timeouts={
            name: _parse_timeout(name, sensor.timeout)
            for name, sensor in sensors.items()
            if sensor.timeout is not None or name == EXECUTED_INPUT
        },
        clocks={name: spec for name, spec in inputs.items() if isinstance(spec, Clock)},
        derived_inputs=derived_inputs,
        counter_inputs=frozenset(_find_counter_inputs(inputs)),
        output=settings.output,
        payloads=_encode_payloads(settings.output, spaces, sensors) if settings.output else [],
        sensor_checksums={
            name: _checksum_sensor(name, sensor, spaces) for name, sensor in sensors.items()
        },
        hold_seconds=hold_seconds,
        signature=zlib.crc32(repr((step_seconds, inputs, spaces.fingerprint)).encode()),
    )


def parse_action(key: str, label: Any, spaces: Spaces) -> int:
    """Return the index of the action `label`, or raise a SettingError that names `key`."""
    try:
        return spaces.actions.get_index(label)
    except ValueError as error:
        raise SettingError(f"{key}: {error}") from None


def validate_topic(key: str, topic: str) -> None:
    byte_count = len(topic.encode(errors="replace"))
    if not (0 < byte_count <= MAX_TOPIC_BYTES and topic.isprintable()) or {"+", "#"} & set(topic):
        raise SettingError(
            f"{key}: {format_value(topic)} is not one topic; it may not have '+' or '#'"
        )


def validate_time_zone(key: str, zone: str | None) -> None:
    try:
        ZoneInfo(zone or "UTC")
    except ZoneInfoNotFoundError, ValueError, OSError:
        problem = f'{format_value(zone)} is not a time zone such as "Europe/Brussels"'
        raise SettingError(f"{key}: {problem}") from None


def _validate_input(key: str, spec: Sensor | Clock | Derived) -> None:
    if isinstance(spec, Clock):
        validate_time_zone(f"{key}.zone", spec.zone)
        return
    if spec.valid and not spec.valid[0] <= spec.valid[1]:
        raise SettingError(f"{key}.valid: must be [low, high]")
    if isinstance(spec, Sensor):
        validate_topic(f"{key}.topic", spec.topic)
        for name, value in (spec.where or {}).items():
            if not (isinstance(name, str) and isinstance(value, str | int | float)):
                problem = 'must be text or a number; write a nested key in quotes, as "a.b"'
                raise SettingError(f"{key}.where.{name}: {problem}")


def _parse_timeout(name: str, text: str | None) -> float:
    if text is None or text == "never":
        return math.inf
    return parse_duration(f"inputs.{name}.timeout", text)


def _compile_derived_inputs(
    inputs: Mapping[str, Sensor | Clock | Derived], spaces: Spaces
) -> dict[str, tuple[Formula, Derived]]:
    """Compile the formulas of the derived `inputs`, and return them in dependency order."""
    variables = {
        name: get_labels(spaces.fields[name]) if name in spaces.fields else None
        for name in inputs.keys() - {EXECUTED_INPUT}
    }
    derived = {
        name: (Formula(f"inputs.{name}.formula", spec.formula, variables, LabelEncoder()), spec)
        for name, spec in inputs.items()
        if isinstance(spec, Derived)
    }
    for formula, _ in derived.values():
        formula.require_numbers()
    try:
        sorter = TopologicalSorter(
            {name: formula.variable_names for name, (formula, _) in derived.items()}
        )
        return {name: derived[name] for name in sorter.static_order() if name in derived}
    except CycleError as error:
        cycle = error.args[1]
        raise SettingError(f"inputs.{cycle[0]}: names itself: {' > '.join(cycle)}") from None


def _checksum_sensor(name: str, sensor: Sensor, spaces: Spaces) -> int:
    """Return a checksum of the settings that determine the raw value of `sensor`."""
    field = spaces.actions if name == EXECUTED_INPUT else spaces.fields.get(name)
    read_settings = (
        sensor.topic,
        sensor.path,
        sensor.scale,
        sensor.valid,
        sensor.counter,
        sensor.values,
    )
    selector = [sensor.where] if sensor.where else []
    return zlib.crc32(repr((read_settings, field and field.to_settings(), *selector)).encode())


def _encode_payloads(
    output: OutputSettings, spaces: Spaces, sensors: Mapping[str, Sensor]
) -> list[bytes]:
    """Return the encoded output payload of each action."""
    validate_topic("output.topic", output.topic)
    for name, sensor in sensors.items():
        if sensor.topic == output.topic:
            raise SettingError(
                f"inputs.{name}.topic: is the output's, so it would receive only its own commands"
            )
    labels = [spaces.actions.get_label(index) for index in range(spaces.actions.size)]
    payloads = dict(enumerate(labels))
    if output.payloads is not None:
        payloads = {
            parse_action("output.payloads", label, spaces): payload
            for label, payload in output.payloads.items()
        }
    for index, label in enumerate(labels):
        if index not in payloads:
            raise SettingError(f"output.payloads: has nothing for {format_value(label)}")
    try:
        ordered_payloads = [payloads[index] for index in range(len(labels))]
        return [
            payload.encode() if isinstance(payload, str) else orjson.dumps(payload)
            for payload in ordered_payloads
        ]
    except (TypeError, UnicodeError) as error:
        raise SettingError(f"output.payloads: cannot be sent: {error}") from None
