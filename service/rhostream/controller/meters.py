"""Conversion of a cumulative meter's total into its increase in each step."""

import math

from rhostream.controller.meter_activity import MeterActivity, MeterProfile, StepAction

UNTRACKED_MESSAGE = "was not followed over the whole step"
# A decrease is rounding jitter if it is small relative to both the total and `max_step_increase`.
MAX_JITTER_TO_TOTAL_RATIO = 1e-4
MAX_JITTER_TO_INCREASE_RATIO = 0.25
MIN_RECOVERY_RATIO = 0.9  # the increase / last decrease ratio at which that decrease is reverted
# An increase is an implausible jump if it exceeds both MIN_JUMP and MAX_INCREASE_RATIO times
# `max_step_increase`. For the first increase, MAX_FIRST_INCREASE_RATIO times the total applies.
MIN_JUMP = 10.0
MAX_INCREASE_RATIO = 10.0
MAX_FIRST_INCREASE_RATIO = 0.01
CONFIRMATION_RATIO = 4.0  # a jump is accepted if the previous jump had a similar size


class CumulativeMeter:
    """`rejects_jumps` is false if the user has configured a valid range instead."""

    def __init__(
        self, step_seconds: float, profile: MeterProfile | None, rejects_jumps: bool
    ) -> None:
        self._rejects_jumps = rejects_jumps
        self.activity = MeterActivity(step_seconds, profile)
        self._profile = self.activity.profile
        self.is_tracking = False
        self._total = math.nan
        self._step_increase = 0.0
        self._step_error: str | None = UNTRACKED_MESSAGE
        self._unreverted_decrease = 0.0
        self._unconfirmed_jump = 0.0
        self._may_be_stuck = False  # no normal increase since the last jump or decrease
        self._was_reset = False

    def add_total(self, total: float, report_time: float | None) -> None:
        """Record a reported `total`. `report_time` is None for a retained message."""
        if report_time is not None:
            self.activity.add_report(report_time)
        previous_total = self._total
        was_tracking = self.is_tracking
        self.is_tracking = True
        max_jitter = min(
            MAX_JITTER_TO_TOTAL_RATIO * abs(previous_total),
            MAX_JITTER_TO_INCREASE_RATIO * self._profile.max_step_increase or math.inf,
        )
        if total < previous_total - max_jitter:
            self._step_error = "was reset"
            self._unreverted_decrease = previous_total - total
            self._was_reset = total < previous_total / 2
            self._unconfirmed_jump = 0.0
            self._may_be_stuck = True
        elif total <= previous_total:
            return
        elif self._is_recovery(total - previous_total):
            self._step_error = "came back from a reset"
            self._unreverted_decrease = 0.0
            self._may_be_stuck = False
        elif was_tracking:
            self._step_increase += total - previous_total
        self._total = total

    def _is_recovery(self, increase: float) -> bool:
        # After a real reset, as of a daily total, a normal increase may match the decrease.
        is_normal = self._was_reset and increase <= 2 * self._profile.max_step_increase
        return 0 < MIN_RECOVERY_RATIO * self._unreverted_decrease <= increase and not is_normal

    def stop_tracking(self) -> None:
        """Invalidate the current step. The next total becomes the new reference."""
        self.is_tracking = False
        self._step_error = self._step_error or UNTRACKED_MESSAGE
        self.activity.discard_reports()

    def close_step(self, action: StepAction) -> tuple[float, str | None]:
        """Return the increase in the step in which `action` ran, and why it is invalid, or None."""
        increase = self._step_increase
        error = self._step_error or self._validate_increase(increase, action.executed)
        if has_increased := bool(increase and not error):
            self._may_be_stuck = False
            self._profile.max_step_increase = max(self._profile.max_step_increase, increase)
        is_steady = action.is_steady and not error
        self.activity.close_step(action.executed, is_steady=is_steady, has_increased=has_increased)
        self._step_increase = 0.0
        self._step_error = None if self.is_tracking else UNTRACKED_MESSAGE
        return increase, error

    def _validate_increase(self, increase: float, action: int | None) -> str | None:
        if not increase:
            is_stuck = self._may_be_stuck and self.activity.can_consume(action)
            return "has not risen since it jumped" if is_stuck else None
        first_limit = MAX_FIRST_INCREASE_RATIO * abs(self._total - increase)
        limit = MAX_INCREASE_RATIO * self._profile.max_step_increase or first_limit
        if not self._rejects_jumps or increase <= max(limit, MIN_JUMP):
            return None
        if increase / CONFIRMATION_RATIO <= self._unconfirmed_jump <= increase * CONFIRMATION_RATIO:
            return None
        self._unconfirmed_jump = increase
        self._may_be_stuck = True
        return f"jumped by {increase:g}, which is implausible for one step"
