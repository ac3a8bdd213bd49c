"""Which actions make a meter increase, and whether its report period is longer than a step."""

import copy
from collections import Counter, deque
from typing import NamedTuple

import msgspec

from rhostream.errors import format_duration
from rhostream_agents.schemas import Schema

# An action is active if the meter increased in over MIN_ACTIVE_FRACTION of its steady steps.
MIN_ACTIVE_FRACTION = 0.2
DECAY_THRESHOLD_COUNT = 256  # larger counts are halved, so that old evidence decays
MAX_PERIOD_STEPS = 1.5
PERIOD_TOLERANCE_STEPS = 0.05
RECENT_INTERVAL_COUNT = 8
MIN_PERIODIC_COUNT = 2
MIN_PERIODIC_RATIO = 9


class StepAction(NamedTuple):
    executed: int | None  # the action that ran for most of a step
    is_steady: bool  # no other action ran in that step or the previous step


class MeterProfile(Schema, array_like=True):
    """A meter's statistics that persist across restarts. The dict is copy-on-write."""

    max_step_increase: float = 0.0
    # By action: the number of steady steps, and the number of those with an increase.
    step_counts: dict[int, tuple[float, float]] = msgspec.field(default_factory=dict)
    period_seconds: float = 0.0  # the shortest recent interval between reports
    periodic_count: float = 0.0  # intervals with a switch that were a multiple of a long period
    aperiodic_count: float = 0.0


class MeterActivity:
    def __init__(self, step_seconds: float, profile: MeterProfile | None) -> None:
        self._step_seconds = step_seconds
        self.profile = copy.copy(profile or MeterProfile())
        self.idle_seconds = 0.0  # idle time since the last report, excluded from the timeout
        self._report_time: float | None = None
        self._intervals: deque[float] = deque(maxlen=RECENT_INTERVAL_COUNT)
        self._has_reported = False  # reset at each step
        self._actions_since_report: set[int] = set()
        self._steady_steps_since_report: Counter[int] = Counter()  # by action
        self._last_increase_action: int | None = None

    def add_report(self, time: float) -> None:
        if self._report_time is not None:
            self._intervals.append(time - self._report_time)
        self._report_time = time
        self._has_reported = True
        self.idle_seconds = 0.0

    def discard_reports(self) -> None:
        """Discard the recent report intervals and step counts, which a fault may have distorted."""
        self._report_time = None
        self._steady_steps_since_report.clear()
        self._intervals.clear()

    def _is_active(self, action: int) -> bool:
        step_count, increase_count = self.profile.step_counts.get(action, (0, 0))
        return increase_count > MIN_ACTIVE_FRACTION * step_count

    def can_consume(self, action: int | None) -> bool:
        """Return whether `action` is active, or no action is known to be active yet."""
        active_actions = set(filter(self._is_active, self.profile.step_counts))
        return action in active_actions or not active_actions

    def update_idle_time(self, action: int | None) -> None:
        """Count a step without a report as idle if `action` is inactive.

        Only one action between two reports can count as idle, in case the meter has failed.
        """
        if action is None or self._has_reported or self._is_active(action):
            return
        if all(map(self._is_active, self._actions_since_report - {action})):
            self.idle_seconds += self._step_seconds

    def close_step(self, action: int | None, is_steady: bool, has_increased: bool) -> None:
        has_reported = self._has_reported
        self._has_reported = False
        if action is None:
            return
        self._steady_steps_since_report[action] += is_steady
        if not has_reported:
            self._actions_since_report.add(action)
            return
        for step_action, step_count in self._steady_steps_since_report.items():
            is_cause = has_increased and is_steady and step_action == action
            self._add_step_counts(step_action, step_count, increase_count=is_cause)
        if has_increased:
            if self._intervals:
                self._classify_interval(action)
            self._last_increase_action = action
        self._actions_since_report.clear()
        self._steady_steps_since_report.clear()

    def _add_step_counts(self, action: int, step_count: int, increase_count: int) -> None:
        step_total, increase_total = self.profile.step_counts.get(action, (0, 0))
        decay = 0.5 if step_total > DECAY_THRESHOLD_COUNT else 1.0
        counts = decay * step_total + step_count, decay * increase_total + increase_count
        self.profile.step_counts = self.profile.step_counts | {action: counts}

    def _classify_interval(self, action: int) -> None:
        # A switch shifts the reports of a low-resolution meter, but not those of a periodic meter.
        profile = self.profile
        interval = self._intervals[-1]
        profile.period_seconds = period = max(min(self._intervals), 1e-9)
        offset = abs(interval - round(interval / period) * period)
        is_slow = period > MAX_PERIOD_STEPS * self._step_seconds
        earlier_actions = self._actions_since_report
        is_attributable = action not in earlier_actions and action == self._last_increase_action
        if not is_slow or offset > PERIOD_TOLERANCE_STEPS * self._step_seconds:
            profile.aperiodic_count += 1
        elif earlier_actions - {action} and not is_attributable:
            profile.periodic_count += 1
        if profile.periodic_count + profile.aperiodic_count > DECAY_THRESHOLD_COUNT:
            profile.periodic_count /= 2
            profile.aperiodic_count /= 2

    @property
    def interval_error(self) -> str | None:
        profile = self.profile
        min_count = MIN_PERIODIC_COUNT + MIN_PERIODIC_RATIO * profile.aperiodic_count
        if profile.periodic_count < min_count:
            return None
        return (
            f"reports only every {format_duration(profile.period_seconds)}, "
            "which is longer than `every`, so its rise cannot be attributed to an action"
        )
