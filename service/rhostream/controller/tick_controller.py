"""Turns a system's messages, live or replayed, into one transition and one action per tick."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from rhostream.controller.actuator_state import ActionRun, ActuatorState, StepExecution
from rhostream.controller.gaps import Gap, GapReason
from rhostream.controller.meter_activity import MeterProfile, StepAction
from rhostream.controller.sensor_inputs import InputSnapshot, SensorInputs
from rhostream.controller.sensor_reading import SensorReading
from rhostream.errors import Refusal, format_value
from rhostream.protocol.transition_builder import TransitionBuilder
from rhostream.settings.binding import EXECUTED_INPUT, HOLD_TICKS_FIELD
from rhostream.spaces.rules import LAST_ACTION, NEXT_PREFIX
from rhostream_agents.safety.action_selection import (
    ActionReason,
    ActionRecord,
    Constraints,
    SelectionContext,
    select_action,
)
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import FIRST, NO_ACTION, State, Transition
lazy from rhostream.settings.agents import AgentSettings  # log readers must not load numba

TICK_SOURCE = "ticks"
# Inputs are read after a delay, to include values published at the tick time.
READ_DELAY_FRACTION = 0.02
MAX_READ_DELAY_SECONDS = 2.0
MIN_STEADY_STEPS = 1.9


class Tick(Schema, array_like=True):
    """The stored state of a tick, from which the next tick continues, even after a restart."""

    time: float  # the scheduled time
    signature: int  # the binding's signature
    values: dict[str, float]  # the valid inputs
    readings: dict[str, SensorReading]
    action_record: ActionRecord | None  # its state is empty if an input was invalid
    has_transition: bool  # the tick completed a transition
    running_label: Any  # the action after the command; a label survives a change of settings
    run_start_time: float
    has_switched: bool
    error_summary: str  # the errors of the inputs, or ""
    meters: dict[str, MeterProfile] = msgspec.field(default_factory=dict)
    reason: ActionReason = ActionReason.UNRECORDED


class TickObservation(NamedTuple):
    """The inputs, state and constraints at a tick."""

    time: float
    values: InputSnapshot
    state: State | None  # None unless every required input is valid
    constraints: Constraints
    execution: StepExecution  # covers the step that ends at `time`


class StepResult(NamedTuple):
    """The result of the step since the last tick: a transition, a gap, or neither."""

    transition: Transition | None = None
    reward_inputs: Mapping[str, float] = {}  # the reward formula's inputs other than the states
    gap: Gap | None = None


class TickController:
    def __init__(self, settings: AgentSettings, last_tick: Tick | None) -> None:
        assert settings.binding is not None
        self.binding = binding = settings.binding
        self._spaces = spaces = settings.spaces
        self._fallback = settings.fallback_action
        self.last_tick = last_tick
        self._last_time = last_tick.time if last_tick else -math.inf
        is_compatible = last_tick and last_tick.signature == binding.signature
        profiles = last_tick.meters if last_tick and is_compatible else {}
        self.inputs = SensorInputs(
            binding, spaces, last_tick.readings if last_tick else {}, profiles
        )
        run = None
        with suppress(ValueError):  # no action ran, or the settings no longer declare it
            if last_tick:
                action = spaces.actions.get_index(last_tick.running_label)
                run = ActionRun(action, last_tick.run_start_time)
        self.actuator = ActuatorState(binding, run)
        # A crash may have come between storing a switch and commanding it.
        self._is_switch_unconfirmed = bool(last_tick and last_tick.has_switched)
        # Why the current step cannot be learned.
        self._interruption: GapReason | None = GapReason.DISCONNECTED
        self.read_delay = min(READ_DELAY_FRACTION * binding.step_seconds, MAX_READ_DELAY_SECONDS)
        report_times = (reading.time for reading in self.inputs.readings.values())
        self._clock_time = max([self._last_time, *report_times])  # the latest time observed

    def inherit_state(self, other: TickController) -> None:
        """Continue from `other` after a change of settings; keep its step if signatures match."""
        self._is_switch_unconfirmed = other._is_switch_unconfirmed
        self._last_time = other._last_time
        self._clock_time = other._clock_time
        self.inputs.inherit_state(other.inputs)
        if other.binding.signature == self.binding.signature:
            self.actuator = other.actuator
            self._interruption = other._interruption
            self.actuator.hold_seconds = self.binding.hold_seconds
            return
        self._interruption = GapReason.SETTINGS_CHANGED
        if EXECUTED_INPUT in self.inputs.readings and not self.inputs.get_error(
            EXECUTED_INPUT, self._clock_time
        ):
            self._record_execution(self._clock_time)

    def sync_clock(self, now: float) -> None:
        """Shift all stored times if the clock was set back. Call this about once per second."""
        if (offset := now - self._clock_time) >= -self.read_delay:
            self._clock_time = max(self._clock_time, now)
            return
        self._clock_time = now
        self._last_time += offset
        self.inputs.shift_times(offset)
        self.actuator.shift_times(offset)
        self._interruption = self._interruption or GapReason.CLOCK_SET_BACK

    def receive_message(
        self, topic: str, payload: bytes, time: float, retained: bool = False
    ) -> bool:
        """Return whether the message replaced or confirmed the value of any input."""
        self.sync_clock(time)
        updated_names = self.inputs.receive_message(topic, payload, time, retained)
        if EXECUTED_INPUT in updated_names:
            self._record_execution(time)
        return bool(updated_names)

    def receive_value(self, name: str, value: Any, time: float, scale: float) -> None:
        if self.inputs.receive_value(name, value, time, scale) and name == EXECUTED_INPUT:
            self._record_execution(time)

    def _record_execution(self, time: float) -> None:
        reading = self.inputs.readings[EXECUTED_INPUT]
        self.actuator.record_report(None if reading.error else int(reading.value), time)

    def record_disconnect(self) -> None:
        self._interruption = GapReason.DISCONNECTED
        self.inputs.record_disconnect()
        self.actuator.record_report(None, self._clock_time)

    def get_latest_tick_time(self, now: float) -> float:
        step_seconds = self.binding.step_seconds
        return math.floor((now - self.read_delay) / step_seconds + 1e-6) * step_seconds

    def is_new_tick(self, tick_time: float) -> bool:
        return tick_time >= self._last_time + self.binding.step_seconds / 2

    def _read_values(
        self, tick_time: float, now: float, executed_action: int | None
    ) -> InputSnapshot:
        """Return every formula variable. `executed_action` ran in the step that ends."""
        run = self.actuator.current_run
        action = run.action if run else self._fallback or 0
        executed_action = run.action if run and executed_action is None else executed_action
        # A meter's reports lag, so the step before must have had the same action too.
        is_steady = bool(
            run and run.start_time <= tick_time - MIN_STEADY_STEPS * self.binding.step_seconds
        )
        values = self.inputs.take_snapshot(tick_time, now, StepAction(executed_action, is_steady))
        values.valid_values[LAST_ACTION] = float(action + self._spaces.actions.low)
        hold_tick_count = self.actuator.count_hold_ticks(run, tick_time)
        values.valid_values[HOLD_TICKS_FIELD] = float(hold_tick_count)
        return values

    def read_inputs(self, tick_time: float, now: float) -> TickObservation:
        """Return the observation. Call this once per tick: it starts the meters' next step."""
        self.sync_clock(now)
        spaces = self._spaces
        execution = self.actuator.close_step(now)
        if self._is_switch_unconfirmed:
            self.actuator.record_publish_time(tick_time)
            self._is_switch_unconfirmed = False
        values = self._read_values(tick_time, now, execution.action)
        constraints = self._resolve_constraints(
            values.valid_values, self.actuator.get_held_action(tick_time)
        )
        values.errors.update(constraints.problems)
        state = None
        # A recovered meter invalidates only the step that ends, unless action selection reads it.
        ignorable_names = (
            values.recovered_names - spaces.fields.keys() - spaces.rules.selection_variables
        )
        if values.errors.keys() <= ignorable_names:
            state = tuple(
                values.valid_values.get(name, float(getattr(field, "low", 0)))
                for name, field in spaces.fields.items()
            )
        return TickObservation(tick_time, values, state, constraints, execution)

    def _resolve_constraints(
        self, values: dict[str, float], held_action: int | None
    ) -> Constraints:
        run = self.actuator.latest_run
        return self._spaces.rules.resolve_constraints(
            values,
            held_action=held_action,
            fallback=self._fallback,
            running_action=run.action if run else None,
        )

    def finish_step(self, observation: TickObservation) -> StepResult:
        if (last_tick := self.last_tick) is None:
            return StepResult()
        step_count = max(round((observation.time - self._last_time) / self.binding.step_seconds), 1)

        def skip_step(reason: GapReason, detail: str = "") -> StepResult:
            return StepResult(
                gap=Gap(self._last_time, observation.time, step_count, detail, reason)
            )

        if step_count > 1 or self._interruption:
            return skip_step(self._interruption or GapReason.DISCONNECTED)
        if observation.state is None or observation.values.errors:
            return skip_step(GapReason.INPUT_FAULT, observation.values.error_summary)
        if (record := last_tick.action_record) is None or not record.state:
            return skip_step(GapReason.INPUT_FAULT, last_tick.error_summary)
        executed_action, pulse = observation.execution
        if EXECUTED_INPUT not in self.binding.sensors:
            executed_action = record.action
        elif executed_action is None:
            return skip_step(GapReason.EXECUTION_UNKNOWN)
        elif pulse:
            label = format_value(self._spaces.actions.get_label(pulse[0]))
            return skip_step(GapReason.STEP_TOO_LONG, f"{label} for {pulse[1]:.0%}")
        inputs = self._collect_reward_inputs(last_tick.values, observation.values.valid_values)
        step = Transition(record.state, executed_action, math.nan, observation.state)
        step.next_allowed = observation.constraints.allowed
        step.flags = FIRST * (not last_tick.has_transition)
        try:
            TransitionBuilder(self._spaces).build_transition(step, record, inputs)
        except Refusal as refusal:
            return skip_step(GapReason.REWARD_FAULT, refusal.message)
        return StepResult(step, inputs)

    def _collect_reward_inputs(
        self, start_values: Mapping[str, float], end_values: Mapping[str, float]
    ) -> dict[str, float]:
        names = self._spaces.rules.input_names  # includes unused inputs, for later formulas
        counters = self.binding.counter_inputs
        inputs = {name: (end_values if name in counters else start_values)[name] for name in names}
        return inputs | {NEXT_PREFIX + name: end_values[name] for name in names}

    def begin_step(
        self, observation: TickObservation, record: ActionRecord, result: StepResult
    ) -> Tick:
        """Begin the next step. With an output, `record` is about to be commanded."""
        previous_run = self.actuator.latest_run
        is_commanded = self.binding.output or EXECUTED_INPUT not in self.binding.sensors
        if is_commanded and record.action != NO_ACTION:
            self.actuator.record_command(record.action, observation.time)
        self._last_time = observation.time
        self._interruption = None
        tick = self._record_tick(observation.values.valid_values, record, previous_run)
        tick.has_transition = result.transition is not None
        tick.error_summary = observation.values.error_summary if observation.state is None else ""
        return tick

    def switch_to_fallback(self, now: float, reason: ActionReason) -> Tick | None:
        """Switch to the fallback. Return None if there is none, or nothing was ever commanded."""
        if self._fallback is None or not self.binding.output or math.isinf(self._last_time):
            return None
        previous_run = self.actuator.latest_run
        values = self._read_values(now, now, None).valid_values
        constraints = copy.replace(self._resolve_constraints(values, None), baseline=None)
        record = select_action(SelectionContext(None, constraints, suspension=reason))
        self.actuator.record_command(record.action, now)
        self._interruption = GapReason.DISCONNECTED
        return self._record_tick(values, record, previous_run)

    def _record_tick(
        self, values: dict[str, float], record: ActionRecord, previous_run: ActionRun | None
    ) -> Tick:
        run = self.actuator.latest_run
        meters = self.inputs.meters
        self.last_tick = Tick(
            time=self._last_time,
            signature=self.binding.signature,
            values=values,
            readings=dict(self.inputs.readings),
            action_record=None if record.action == NO_ACTION else record,
            has_transition=False,
            running_label=self._spaces.actions.get_label(run.action) if run else None,
            run_start_time=run.start_time if run else -math.inf,
            has_switched=run != previous_run,
            error_summary="",
            meters={name: copy.copy(meter.activity.profile) for name, meter in meters.items()},
            reason=record.reason,
        )
        return self.last_tick
