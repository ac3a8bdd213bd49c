"""The latest value of each input of a bound agent, and whether that value is usable."""

import copy
import math
from collections import defaultdict
from collections.abc import Set
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from rhostream import limits
from rhostream.controller.meter_activity import MeterProfile, StepAction
from rhostream.controller.meters import CumulativeMeter
from rhostream.controller.report_intervals import DAY, HOUR
from rhostream.controller.sensor_reading import SensorReading
from rhostream.controller.value_parsing import (
    describe_path_mismatch,
    parse_action,
    parse_label,
    parse_number,
    validate_number,
)
from rhostream.protocol.sensor_payloads import (
    ABSENT,
    BOOLEAN_STRINGS,
    get_value_at_path,
    is_missing_value,
    normalize_value,
    parse_sensor_payload,
)
from rhostream.settings.binding import EXECUTED_INPUT, Binding, Clock
from rhostream.spaces.error_codes import is_in_declared_range
from rhostream.spaces.fields import LabelField
from rhostream.spaces.spaces import Spaces

NO_READING_MESSAGE = "has not been heard"
# Default timeouts of a sensor that reports infrequently.
RULE_INPUT_TIMEOUT_SECONDS = 26 * HOUR
STATE_INPUT_TIMEOUT_SECONDS = 4 * DAY
MIN_OVERDUE_AGE_SECONDS = 3 * HOUR


class InputSnapshot(NamedTuple):
    """The inputs at one tick. Each input has either a value or an error."""

    valid_values: dict[str, float]
    errors: dict[str, str]
    recovered_names: set[str]  # meters and their formulas whose error ended with the last step

    @property
    def error_summary(self) -> str:
        """The errors that persist, or else the errors of the completed step."""
        names = [name for name in self.errors if name not in self.recovered_names] or self.errors
        return "; ".join(f"{name} {self.errors[name]}" for name in names)


class SensorInputs:
    """`readings` and `meter_profiles` are restored from before a restart or a settings change."""

    def __init__(
        self,
        binding: Binding,
        spaces: Spaces,
        readings: dict[str, SensorReading],
        meter_profiles: dict[str, MeterProfile],
    ) -> None:
        self._binding = binding
        self._spaces = spaces
        self.meters = {
            name: CumulativeMeter(
                binding.step_seconds, meter_profiles.get(name), rejects_jumps=sensor.valid is None
            )
            for name, sensor in binding.sensors.items()
            if sensor.counter
        }
        self.readings = self._select_compatible(readings)
        # These three sets cover the current connection only.
        self._sensors_with_message: set[str] = set()
        self._sensors_with_live_message: set[str] = set()
        self._sensors_with_current_value: set[str] = set()
        self.broker_time: float | None = None  # the retained messages are complete up to this time
        self._path_mismatches: dict[str, str] = {}
        self._sensors_by_topic: dict[str, list[str]] = defaultdict(list)
        for name, sensor in binding.sensors.items():
            self._sensors_by_topic[sensor.topic].append(name)
        self._rule_inputs = self._find_source_sensors(spaces.rules.selection_variables)
        self._state_inputs = self._find_source_sensors(spaces.fields.keys())

    def _select_compatible(self, readings: dict[str, SensorReading]) -> dict[str, SensorReading]:
        """Return the `readings` that were parsed with their sensor's current settings."""
        checksums = self._binding.sensor_checksums
        return {
            name: reading
            for name, reading in readings.items()
            if checksums.get(name) == reading.settings_checksum
        }

    def _find_source_sensors(self, input_names: Set[str]) -> set[str]:
        """Return the sensors that `input_names` depend on, directly or through formulas."""
        names = set(input_names)
        for name, (formula, _) in reversed(self._binding.derived_inputs.items()):
            if name in names:
                names |= formula.variable_names
        return names & self._binding.sensors.keys()

    def receive_message(
        self, topic: str, payload: bytes, time: float, retained: bool = False
    ) -> list[str]:
        """Apply a message, and return the inputs whose value it replaced or confirmed."""
        if topic not in self._sensors_by_topic:
            return []
        content = parse_sensor_payload(payload)
        updated_names = []
        for name in self._sensors_by_topic[topic]:
            sensor = self._binding.sensors[name]
            value = (
                content
                if is_missing_value(content)
                else get_value_at_path(content, sensor.path, sensor.where)
            )
            if value is ABSENT:
                if name not in self.readings:
                    mismatch = describe_path_mismatch(content, sensor.path, sensor.where)
                    self._path_mismatches[name] = mismatch
            elif self.receive_value(name, value, time, sensor.scale, retained):
                updated_names.append(name)
        return updated_names

    def receive_value(
        self, name: str, value: Any, time: float, scale: float, retained: bool = False
    ) -> bool:
        """Return whether `value` replaced or confirmed the sensor's value."""
        previous = self.readings.get(name)
        is_first = name not in self._sensors_with_message
        self._sensors_with_message.add(name)
        reading = self._parse_reading(name, value, time, scale, previous)
        if retained:
            key = reading.key
            is_current = True
            # After the first message, any newer value would have arrived as a live message.
            if previous and not (is_first and previous.is_superseded_by(key, self.broker_time)):
                reading = previous
                is_current = is_first and previous.is_confirmed_by(key, self.broker_time)
            self.readings[name] = reading = reading.copy_with_retained(key)
            if not is_current:
                return False
        else:
            is_consecutive = name in self._sensors_with_live_message
            if previous and is_consecutive and not (previous.error or reading.error):
                reading.intervals = previous.intervals.add_interval(
                    max(time - previous.time, 0.0), is_repeat=reading.value == previous.value
                )
            self._sensors_with_live_message.add(name)
            self.readings[name] = reading
        self._sensors_with_current_value.add(name)
        if name in self.meters and reading.error is None:
            self.meters[name].add_total(reading.value, None if retained else time)
        return True

    def _parse_reading(
        self, name: str, value: Any, time: float, scale: float, previous: SensorReading | None
    ) -> SensorReading:
        reading = copy.copy(previous) or SensorReading.create_empty(
            self._binding.sensor_checksums[name]
        )
        reading.time = time
        try:
            reading.value = self._parse_value(name, value, scale, reading)
            reading.error = None
            reading.reference_keys = [reading.reference_keys[0], reading.value]
        except ValueError as error:
            reading.value = math.nan
            reading.error = str(error)
        return reading

    def _parse_value(self, name: str, value: Any, scale: float, reading: SensorReading) -> float:
        """Return the raw value or raise ValueError. A measurement updates `reading`'s range."""
        sensor = self._binding.sensors[name]
        field = self._spaces.fields.get(name)
        is_translated = False
        for text, translation in (sensor.values or {}).items():
            if is_translated := normalize_value(text) == normalize_value(value):
                value = translation
                break
        if (
            name == EXECUTED_INPUT
            and (action := self._match_payload(value, sensor.path)) is not None
        ):
            return action
        if isinstance(value, dict | list):
            raise ValueError(f"is not one value: {describe_path_mismatch(value, sensor.path)}")
        if name == EXECUTED_INPUT:
            return parse_action(self._spaces.actions, value)
        if isinstance(field, LabelField):
            return parse_label(field, value)
        if isinstance(value, bool | str) and normalize_value(value) in BOOLEAN_STRINGS:
            value = BOOLEAN_STRINGS[normalize_value(value)]
            is_translated = True
        number = parse_number(value)
        scaled_number = number if is_translated else number * scale
        if sensor.counter:
            return scaled_number
        raw_value = validate_number(field, scaled_number, sensor.valid)
        if not (is_translated or sensor.valid):
            reading.observed_range, error = reading.observed_range.add_reading(number)
            if error and not is_in_declared_range(field, raw_value):
                raise ValueError(error)
        return raw_value

    def _match_payload(self, value: Any, path: str | None) -> int | None:
        """Return the action whose output payload matches `value`, if exactly one does."""
        matches = [
            action
            for action, payload in enumerate(map(parse_sensor_payload, self._binding.payloads))
            if normalize_value(value)
            in (normalize_value(payload), normalize_value(get_value_at_path(payload, path)))
        ]
        return matches[0] if len(matches) == 1 else None

    def inherit_state(self, previous: SensorInputs) -> None:
        """After a settings change, adopt the state of each sensor whose settings are unchanged."""
        self.broker_time = previous.broker_time
        for name, reading in self._select_compatible(previous.readings).items():
            self.readings[name] = reading
            self._sensors_with_message |= previous._sensors_with_message & {name}
            self._sensors_with_current_value |= previous._sensors_with_current_value & {name}
            if name in self.meters and previous._binding.signature == self._binding.signature:
                self.meters[name] = previous.meters[name]
            elif name in self.meters and previous.meters[name].is_tracking:
                self.meters[name].add_total(reading.reference_keys[1], report_time=None)

    @property
    def topics_without_reading(self) -> set[str]:
        sensors = self._binding.sensors
        return {sensors[name].topic for name in sensors.keys() - self.readings.keys()}

    def is_awaiting_message(self, name: str) -> bool:
        """Return whether `name` is a sensor that has had no message, even one without its path."""
        has_message = name in self.readings or name in self._path_mismatches
        return name in self._binding.sensors and not has_message

    def restart_meter_steps(self) -> None:
        """Start a step, so that an immediate `take_snapshot` gives each meter an increase of 0."""
        for meter in self.meters.values():
            meter.close_step(StepAction(executed=None, is_steady=False))

    def record_disconnect(self) -> None:
        """Record that messages may have been missed."""
        self._sensors_with_message.clear()
        self._sensors_with_live_message.clear()
        self._sensors_with_current_value.clear()
        self.broker_time = None
        for meter in self.meters.values():
            meter.stop_tracking()

    def shift_times(self, offset: float) -> None:
        """Add `offset` seconds to each stored time, so that ages survive a clock step."""
        for name, reading in self.readings.items():
            self.readings[name] = copy.replace(reading, time=reading.time + offset)

    def get_error(self, name: str, now: float) -> str | None:
        """Return why the sensor is unusable, as text that follows its name, or None."""
        meter_error = self.meters[name].activity.interval_error if name in self.meters else None
        return self._get_reading_error(name, now) or meter_error

    def _get_reading_error(self, name: str, now: float) -> str | None:
        if (reading := self.readings.get(name)) is None:
            mismatch = self._path_mismatches.get(name)
            return f"{NO_READING_MESSAGE}: {mismatch}" if mismatch else NO_READING_MESSAGE
        if name == EXECUTED_INPUT and name not in self._sensors_with_current_value:
            # An actuator may report only changes, and a change may have been missed.
            return f"{NO_READING_MESSAGE} since the connection was interrupted"
        meter = self.meters.get(name)
        age = now - reading.time - (meter.activity.idle_seconds if meter else 0.0)
        return "is stale" if age > self._get_timeout(name, reading) else reading.error

    def _get_timeout(self, name: str, reading: SensorReading) -> float:
        if name in self._binding.timeouts:
            return self._binding.timeouts[name]
        default_seconds = math.inf  # a cost-only input, such as a price, may never change
        if name in self._rule_inputs or name in self.meters:
            default_seconds = RULE_INPUT_TIMEOUT_SECONDS
        elif name in self._state_inputs:
            default_seconds = STATE_INPUT_TIMEOUT_SECONDS
        return reading.intervals.get_timeout(default_seconds, is_zero=reading.value == 0)

    def find_overdue_inputs(self, now: float) -> dict[str, float]:
        """Return the age of each unusually old input of a rule that has no configured timeout."""
        return {
            name: now - reading.time
            for name, reading in self.readings.items()
            if name not in self._binding.timeouts
            and now - reading.time
            > max(MIN_OVERDUE_AGE_SECONDS, 2 * reading.intervals.recurring_interval)
            and name in self._rule_inputs
            and not self.get_error(name, now)
        }

    def describe_sensors(self, now: float) -> list[dict[str, Any]]:
        """Return each sensor's entry for the status API. A meter's value is its total."""
        return [self._describe_sensor(name, now) for name in self._binding.sensors]

    def _describe_sensor(self, name: str, now: float) -> dict[str, Any]:
        reading = self.readings.get(name)
        return {
            "name": name,
            "topic": self._binding.sensors[name].topic,
            "value": self.decode_value(name, reading.value)
            if reading and not reading.error
            else None,
            "age": reading and max(now - reading.time, 0),
            "problem": self.get_error(name, now),
        }

    def decode_value(self, name: str, raw_value: float) -> Any:
        """Return `raw_value` as the user writes it: a label, an integer or a float."""
        field = self._spaces.fields.get(name)
        if name == EXECUTED_INPUT:
            return self._spaces.actions.get_label(int(raw_value))
        if isinstance(field, LabelField):
            return field.get_label(int(raw_value))
        is_integer = float(raw_value).is_integer() and abs(raw_value) < limits.MAX_SAFE_INTEGER
        return int(raw_value) if is_integer else raw_value

    def take_snapshot(self, tick_time: float, now: float, action: StepAction) -> InputSnapshot:
        """Return all inputs at `tick_time`, and close the meters' step, in which `action` ran."""
        clocks = self._binding.clocks
        fields = self._spaces.fields
        values = {name: _read_clock(clock, tick_time) for name, clock in clocks.items()}
        errors: dict[str, str] = {}
        recovered_names: set[str] = set()
        for name, sensor in self._binding.sensors.items():
            if name not in self.meters:
                if sensor_error := self._get_reading_error(name, now):
                    errors[name] = sensor_error
                else:
                    values[name] = self.readings[name].value
                continue
            increase, step_error = self._close_meter_step(name, now, action)
            if sensor_error := self.get_error(name, now):
                errors[name] = sensor_error
            elif step_error:
                errors[name] = step_error
                if self.meters[name].is_tracking:
                    recovered_names.add(name)
            else:
                try:
                    values[name] = validate_number(fields.get(name), increase, sensor.valid)
                except ValueError as error:
                    errors[name] = f"has a rise that {error}"
                    recovered_names.add(name)
        for name, (formula, derived) in self._binding.derived_inputs.items():
            if missing_names := formula.variable_names - values.keys():
                errors[name] = f"needs {min(missing_names)}"
                if missing_names <= recovered_names:
                    recovered_names.add(name)
                continue
            try:
                value = float(formula(values.__getitem__))
                values[name] = validate_number(fields.get(name), value, derived.valid)
            except ValueError as error:
                errors[name] = str(error)
        for name in clocks.keys() & fields.keys():
            value = values.pop(name)
            try:
                if fields[name].to_learner_field(name).is_integer:
                    value = math.floor(value)
                values[name] = validate_number(fields[name], value)
            except ValueError as error:
                errors[name] = str(error)
        return InputSnapshot(values, dict(sorted(errors.items())), recovered_names)

    def _close_meter_step(
        self, name: str, now: float, action: StepAction
    ) -> tuple[float, str | None]:
        meter = self.meters[name]
        reading = self.readings.get(name)
        if reading and reading.intervals.max_repeat_seconds < self._binding.step_seconds:
            meter.activity.update_idle_time(action.executed)  # the meter reports only changes
        if self._get_reading_error(name, now):
            meter.stop_tracking()
        return meter.close_step(action)


def _read_clock(clock: Clock, time: float) -> float:
    local_time = datetime.fromtimestamp(time, ZoneInfo(clock.zone) if clock.zone else None)
    return {
        "hour": local_time.hour + local_time.minute / 60 + local_time.second / 3600,
        "weekday": local_time.weekday(),
        "day": local_time.timetuple().tm_yday,
        "month": local_time.month,
    }[clock.clock]
