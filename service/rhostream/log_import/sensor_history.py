"""Replays a sensor history, with one row per message or change, through the tick controller."""

import copy
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson

from rhostream.controller.gaps import Gap, GapReason
from rhostream.controller.tick_controller import TickController
from rhostream.core.tick_actions import select_passive_action
from rhostream.errors import format_value
from rhostream.log_import.file_reader import FileReader, InvalidLogError
from rhostream.log_import.number_parsing import NumberParser
from rhostream.log_import.table import SAMPLE_ROW_COUNT, LogLayout
from rhostream.log_import.time_parsing import InvalidTimeError, parse_times
from rhostream.protocol.sensor_payloads import is_missing_value
from rhostream.reporting.wording import describe_gap
from rhostream.settings.agents import AgentSettings
from rhostream.settings.binding import EXECUTED_INPUT, Sensor
from rhostream_agents.transitions import (
    COMPUTED_REWARD,
    FIRST,
    TRUNCATED,
    Array,
    Transition,
    Transitions,
)

NAME_COLUMNS = ("topic", "entity_id", "entity")
VALUE_COLUMNS = ("payload", "state", "value")
TIME_COLUMNS = ("last_changed", "last_updated", "time", "timestamp", "tst")
MAX_TICKS = 20_000_000
MAX_LISTED_CAUSES = 5
LONG_INTERVAL_QUANTILE = 0.9
OUTAGE_TO_LONG_INTERVAL_RATIO = 20.0
OUTAGE_MESSAGE = "nothing at all was recorded, as in an outage (see --max-gap)"


class SensorHistory(NamedTuple):
    transitions: Transitions
    end_times: Array
    row_count: int
    skip_messages: list[str]
    inputs: dict[str, Array]  # the reward formula's inputs, by name


def read_sensor_history(
    reader: FileReader, settings: AgentSettings, layout: LogLayout
) -> SensorHistory | None:
    """Return the transitions of the file, or None if it is not a sensor history."""
    time_columns = [
        name for name in (layout.time_column, *TIME_COLUMNS) if name and reader.find_column(name)
    ]
    name_column = reader.find_column(*NAME_COLUMNS)
    value_column = reader.find_column(*VALUE_COLUMNS)
    has_action = reader.find_column(layout.action_column or "action")
    if has_action or not (name_column and value_column and (time_columns or settings.binding)):
        return None
    if not time_columns:
        raise InvalidLogError(
            "it has a row for each change of a sensor; give the column of its time with --time"
        )
    if settings.binding is None:
        raise InvalidLogError(
            "it has a row for each change of a sensor. To read that, set `every`, `inputs` and a "
            f"formula for the cost in {settings.name!r}, as for a system's own topics"
        )
    if layout.unit_column or layout.units_are_episodes:
        raise InvalidLogError(
            "it has a row for each change of one system, so it takes no --by or --episodes"
        )
    paths = sorted({sensor.path for sensor in settings.binding.sensors.values() if sensor.path})
    attributes = {
        path: column for path in paths if (column := reader.find_column(f"attributes.{path}", path))
    }
    if attributes and not layout.time_column:  # `last_changed` ignores a change of an attribute
        time_columns.sort(key=lambda name: name != "last_updated")
    rows = []
    row_count = 0
    column_names = [name_column, value_column, *time_columns]
    time_column_count = len(time_columns)
    for line, (name, value, *cells) in reader.read_rows(
        column_names, optional=[*attributes.values()]
    ):
        row_count += 1
        timestamps = [cell for cell in cells[:time_column_count] if not is_missing_value(cell)]
        if timestamps and name:
            rows.append((line, str(name).strip(), timestamps[0], value, *cells[time_column_count:]))
    if not rows:
        message = f"no row has both {name_column!r} and {time_columns[0]!r}"
        raise InvalidLogError(message if row_count else "it has no rows")
    line_numbers, names, time_cells, values, *attribute_columns = zip(*rows, strict=True)
    parser = NumberParser(layout.decimal_mark, time_cells[:1000], reader.has_semicolons)
    zones = [clock.zone for clock in settings.binding.clocks.values()]
    notation = layout.time_notation._replace(
        zone=layout.time_notation.zone or next(iter(zones), None)
    )
    name_indices = np.unique(names, return_inverse=True)[1]
    try:
        times = parse_times(time_cells, name_indices, notation, parser, True)
    except InvalidTimeError as error:
        location = f"{reader.row_label} {line_numbers[error.row]}, column {time_columns[0]!r}"
        raise InvalidLogError(f"{location}: {error}") from None
    controller = TickController(
        _make_passive_settings(settings, set(names), layout.action_column), None
    )
    make_parser = partial(NumberParser, layout.decimal_mark, has_semicolons=reader.has_semicolons)
    columns = RowColumns(names, values, dict(zip(attributes, attribute_columns, strict=True)))
    handlers = _build_handlers(controller, columns, make_parser)
    row_order = [row for row in np.argsort(times, kind="stable").tolist() if names[row] in handlers]
    if (tick_count := np.ptp(times[row_order]) / controller.binding.step_seconds) > MAX_TICKS:
        raise InvalidLogError(f"it spans {tick_count:,.0f} ticks; the limit is {MAX_TICKS:,}")

    steps: list[Transition] = []
    end_times: list[float] = []
    gaps: list[Gap] = []
    reward_inputs: defaultdict[str, list[float]] = defaultdict(list)
    step_seconds = controller.binding.step_seconds
    tick_index = round(controller.get_latest_tick_time(times[row_order[0]]) / step_seconds) + 1

    def run_ticks_until(time: float) -> None:
        nonlocal tick_index
        while (now := tick_index * step_seconds + controller.read_delay) < time:
            observation = controller.read_inputs(tick_index * step_seconds, now)
            tick_index += 1
            result = controller.finish_step(observation)
            controller.begin_step(observation, select_passive_action(observation), result)
            if result.transition:
                steps.append(result.transition)
                end_times.append(observation.time)
                for name, value in result.reward_inputs.items():
                    reward_inputs[name].append(value)
            elif result.gap:
                gaps.append(result.gap)

    sorted_times = np.sort(times)
    max_gap = layout.max_gap_seconds or _estimate_outage_threshold(sorted_times, step_seconds)
    is_outage = np.diff(sorted_times) > max_gap
    outages = deque(zip(sorted_times[:-1][is_outage], sorted_times[1:][is_outage], strict=True))
    for row in row_order:
        while outages and outages[0][1] <= times[row]:
            outage_start, outage_end = outages.popleft()
            run_ticks_until(outage_start + 2 * controller.read_delay)
            controller.record_disconnect()
            tick_index = max(
                tick_index, round(controller.get_latest_tick_time(outage_end) / step_seconds) + 1
            )
        run_ticks_until(times[row])
        for handle_row in handlers[names[row]]:
            handle_row(row, times[row])
    run_ticks_until(times[row_order[-1]] + 2 * controller.read_delay)
    _validate_step_length(controller, gaps, len(steps))
    causes: Counter[str] = Counter()
    for gap in gaps:
        cause = describe_gap(copy.replace(gap, detail=gap.summary))
        causes[OUTAGE_MESSAGE if gap.reason is GapReason.DISCONNECTED else cause] += gap.step_count
    notes = [f"{count:,} because {text}." for text, count in causes.most_common(MAX_LISTED_CAUSES)]
    if row_count > len(rows):
        notes.append(f"{row_count - len(rows):,} rows without a name or a time.")
    if layout.reward_column:
        notes.append(
            f"The column {layout.reward_column!r}, since the settings' formula gives the cost."
        )
    if not steps:
        raise InvalidLogError(" Left out: ".join(["it holds no complete step.", *notes]))
    transitions = _build_transitions(steps, settings)
    transitions.duration *= (
        step_seconds / layout.duration_unit_seconds if layout.duration_unit_seconds else 1
    )
    inputs = {name: np.array(values) for name, values in reward_inputs.items()}
    return SensorHistory(transitions, np.array(end_times), row_count, notes, inputs)


def _validate_step_length(
    controller: TickController, gaps: list[Gap], transition_count: int
) -> None:
    """Raise `InvalidLogError` if the setting `every` would make the valid steps a biased sample."""
    for name, meter in controller.inputs.meters.items():
        if problem := meter.activity.interval_error:
            raise InvalidLogError(f"{name} {problem}")
    pulse_gaps = [gap for gap in gaps if gap.reason is GapReason.STEP_TOO_LONG]
    if len(pulse_gaps) > transition_count:
        raise InvalidLogError(
            f"in {len(pulse_gaps):,} steps the action switches within the step: "
            + describe_gap(pulse_gaps[-1])
        )


def _estimate_outage_threshold(times: Array, step_seconds: float) -> float:
    if not len(intervals := np.diff(np.unique(times))):
        return step_seconds
    quantile = float(np.quantile(intervals, LONG_INTERVAL_QUANTILE, method="lower"))
    return max(OUTAGE_TO_LONG_INTERVAL_RATIO * quantile, 2 * step_seconds)


def _make_passive_settings(
    settings: AgentSettings, names: set[str], entity: str | None
) -> AgentSettings:
    """Remove the output. The `executed` input defaults to `entity`, then to the output topic."""
    binding = settings.binding
    assert binding is not None
    sensor = binding.sensors.get(EXECUTED_INPUT)
    if sensor is None and entity:
        matches = [name for name in names if entity in (name, name.partition(".")[2])]
        sensor = Sensor(topic="", entity=matches[0] if len(matches) == 1 else entity)
    elif sensor is None and binding.output:
        if binding.output.topic not in names:
            raise InvalidLogError(
                f"nothing in it says what ran; add inputs.{EXECUTED_INPUT}, or pass --action"
            )
        sensor = Sensor(topic=binding.output.topic)
    if sensor is not None:
        binding = replace(
            binding,
            sensors=binding.sensors | {EXECUTED_INPUT: sensor},
            timeouts={EXECUTED_INPUT: math.inf} | binding.timeouts,
            sensor_checksums={EXECUTED_INPUT: 0} | binding.sensor_checksums,
        )
    return replace(settings, binding=replace(binding, output=None))


class RowColumns(NamedTuple):
    names: Sequence[str]
    values: Sequence[Any]
    attributes: dict[str, Sequence[Any]]  # by the path of an input

    def select_column(self, entity: str, path: str | None) -> Sequence[Any]:
        """Return the attribute that `path` names if `entity` has it, and else the values."""
        column = self.attributes.get(path or "", ())
        pairs = zip(self.names, column, strict=False)
        has_attribute = any(name == entity and not is_missing_value(cell) for name, cell in pairs)
        return column if has_attribute else self.values


type RowHandler = Callable[[int, float], None]  # takes a row's index and its time


def _build_handlers(
    controller: TickController,
    columns: RowColumns,
    make_parser: Callable[[Iterable[Any]], NumberParser],
) -> dict[str, list[RowHandler]]:
    """Return the handlers by topic or entity. `make_parser` infers the decimal mark from cells."""

    def receive_message(topic: str, row: int, time: float) -> None:
        cell = columns.values[row]
        controller.receive_message(
            topic, cell.encode() if isinstance(cell, str) else orjson.dumps(cell), time
        )

    def receive_value(
        name: str, scale: float, column: Sequence[Any], parser: NumberParser, row: int, time: float
    ) -> None:
        try:
            value = parser.parse_cell(column[row])
        except ValueError:
            value = column[row]
        controller.receive_value(name, value, time, scale)

    handlers: dict[str, list[RowHandler]] = {}
    names = set(columns.names)
    for name, sensor in controller.binding.sensors.items():
        if sensor.topic in names:
            handlers[sensor.topic] = [partial(receive_message, sensor.topic)]
            continue
        entity = _resolve_entity(name, sensor, names)
        has_same_unit = _get_statestream_entity(sensor.topic) == entity or sensor.scale == 1
        if sensor.entity_scale is None and not has_same_unit:
            raise InvalidLogError(
                f"inputs.{name} has a scale, but {format_value(entity)} may be in another unit "
                "than its topic; set entity_scale, such as 1"
            )
        scale = sensor.scale if sensor.entity_scale is None else sensor.entity_scale
        column = columns.select_column(entity, sensor.path)
        parser = make_parser(islice(filter(None, column), SAMPLE_ROW_COUNT))
        handlers.setdefault(entity, []).append(partial(receive_value, name, scale, column, parser))
    return handlers


def _get_statestream_entity(topic: str) -> str:
    """Return DOMAIN.NAME for BASE/DOMAIN/NAME/state, a topic of Home Assistant's statestream."""
    return ".".join(topic.removesuffix("/state").split("/")[-2:])


def _resolve_entity(name: str, sensor: Sensor, names: set[str]) -> str:
    matches = [entity for entity in names if entity.partition(".")[2] == name]
    candidates = [_get_statestream_entity(sensor.topic), *matches * (len(matches) == 1)]
    for entity in [sensor.entity] if sensor.entity else candidates:
        if entity in names:
            return entity
    raise InvalidLogError(
        f'no row is for inputs.{name}; name its entity, as in entity = "sensor.{name}". '
        f"The file has {format_value(sorted(names)[:30])}"
    )


def _build_transitions(steps: list[Transition], settings: AgentSettings) -> Transitions:
    """Return `steps` with unknown action probabilities, truncated at each gap."""
    transitions = Transitions.from_rows(steps, settings.spaces.actions.size)
    is_truncated = np.append(transitions.flags[1:] & FIRST > 0, True)
    columns = {
        "flags": np.where(is_truncated, TRUNCATED, 0) | COMPUTED_REWARD,
        "probability": transitions.reward * math.nan,
    }
    return Transitions.from_columns(**transitions.get_columns() | columns)
