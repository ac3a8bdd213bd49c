"""Which action an actuator executes, by its own reports or else by the last command."""

import math
from collections import defaultdict
from typing import NamedTuple

from rhostream.settings.binding import Binding

# A switch that follows a tick within both of these delays counts as made at the tick.
MAX_SWITCH_DELAY_STEPS = 0.2
MAX_SWITCH_DELAY_SECONDS = 10.0
ROUNDING_TOLERANCE_STEPS = 1e-3
MAX_PULSE_STEPS = 2 / 3  # a shorter run counts as a pulse
MIN_DUTY_CYCLE = 0.03  # pulses with a lower duty cycle are ignored


class ActionRun(NamedTuple):
    """An uninterrupted execution of one action."""

    action: int
    start_time: float


class StepExecution(NamedTuple):
    """What the actuator reported during a step."""

    action: int | None  # the action that ran for most of the step
    pulse: tuple[int, float] | None  # an action that pulsed within the step, and its duty cycle


class ActuatorState:
    def __init__(self, binding: Binding, restored_run: ActionRun | None) -> None:
        self._step_seconds = binding.step_seconds
        self._max_delay_seconds = min(
            MAX_SWITCH_DELAY_STEPS * binding.step_seconds, MAX_SWITCH_DELAY_SECONDS
        )
        self.hold_seconds = binding.hold_seconds
        self.current_run = restored_run
        self._pending_run: ActionRun | None = None  # commanded, but not yet reported
        self.reported_action: int | None = None
        self._accounted_time = 0.0
        self._switch_time = -math.inf
        self._has_pulsed = False  # reset at each step, like `_seconds_by_action`
        self._seconds_by_action: dict[int | None, float] = defaultdict(float)

    @property
    def latest_run(self) -> ActionRun | None:
        return self._pending_run or self.current_run

    def record_command(self, action: int, time: float) -> None:
        if self.reported_action is None:
            self.current_run = self._continue_run(self.latest_run, action, time)
            self._pending_run = None
        elif self.current_run and self.current_run.action == action:
            self._pending_run = None
        else:
            self._pending_run = self._continue_run(self._pending_run, action, time)

    def record_report(self, action: int | None, time: float) -> None:
        """Record the actuator's reported `action`, which is None if it has become unknown."""
        self._account_time(time)
        if action != self.reported_action:
            is_switch = None not in (action, self.reported_action)
            is_short = time - self._switch_time < MAX_PULSE_STEPS * self._step_seconds
            self._has_pulsed |= is_switch and is_short
            self._switch_time = time if is_switch else -math.inf
        self.reported_action = action
        if action is not None:
            self.current_run = self._continue_run(self.current_run, action, time)
            # An early report of another action may have been sent before the command arrived.
            if (pending := self._pending_run) and (
                pending.action == action or time > pending.start_time + self._step_seconds / 2
            ):
                self._pending_run = None

    def _continue_run(self, run: ActionRun | None, action: int, time: float) -> ActionRun:
        """Return `run` if it executes `action`, or else a new run that starts at `time`."""
        if run and run.action == action:
            return run
        tick_index = math.floor(time / self._step_seconds + ROUNDING_TOLERANCE_STEPS)
        tick_time = tick_index * self._step_seconds
        return ActionRun(action, tick_time if time - tick_time < self._max_delay_seconds else time)

    def record_publish_time(self, time: float) -> None:
        """Restart the latest run's hold at `time`, if its command was published late."""
        if (run := self.latest_run) and time > run.start_time + self._max_delay_seconds:
            if self._pending_run:
                self._pending_run = ActionRun(run.action, time)
            elif self.reported_action is None:
                self.current_run = ActionRun(run.action, time)

    def shift_times(self, offset: float) -> None:
        """Add `offset` seconds to each stored time, so that holds survive a clock step."""
        self.current_run, self._pending_run = (
            run and ActionRun(run.action, run.start_time + offset)
            for run in (self.current_run, self._pending_run)
        )
        self._accounted_time += offset
        self._switch_time += offset

    def _account_time(self, time: float) -> None:
        self._seconds_by_action[self.reported_action] += max(time - self._accounted_time, 0)
        self._accounted_time = time

    def close_step(self, now: float) -> StepExecution:
        self._account_time(now)
        seconds = self._seconds_by_action
        actions = [action for action in seconds if action is not None]
        pulse = None
        if self._has_pulsed and len(actions) > 1:
            action = sorted(actions, key=seconds.__getitem__)[-2]
            if (duty_cycle := seconds[action] / self._step_seconds) > MIN_DUTY_CYCLE:
                pulse = action, duty_cycle
        self._seconds_by_action = defaultdict(float)
        self._has_pulsed = False
        return StepExecution(max(seconds, key=seconds.__getitem__), pulse)

    def get_hold_end_time(self, run: ActionRun | None) -> float:
        return run.start_time + self.hold_seconds[run.action] if run else -math.inf

    def count_hold_ticks(self, run: ActionRun | None, tick_time: float) -> int:
        """Return the number of ticks, from `tick_time` on, at which `run` must continue."""
        hold_steps = max(self.get_hold_end_time(run) - tick_time, 0) / self._step_seconds
        return math.ceil(hold_steps - ROUNDING_TOLERANCE_STEPS)

    def get_held_action(self, tick_time: float) -> int | None:
        """Return the action that a hold requires at `tick_time`, or None."""
        runs = self.current_run, self._pending_run
        return next(
            (run.action for run in runs if run and self.count_hold_ticks(run, tick_time)), None
        )
