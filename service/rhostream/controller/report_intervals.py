"""The timeout of a sensor that has none in its settings, estimated from its report intervals."""

import math

from rhostream_agents.schemas import Schema

HOUR = 3600.0
DAY = 24 * HOUR
MIN_PERIODIC_TIMEOUT_SECONDS = HOUR
MIN_ON_CHANGE_TIMEOUT_SECONDS = 3 * HOUR
MIN_COST_INPUT_TIMEOUT_SECONDS = 4 * DAY
TIMEOUT_FACTOR = 4
# A sensor is periodic once it has repeated a value for MIN_REPEAT_FACTOR * `recurring_interval`.
MIN_REPEAT_FACTOR = 3
MIN_INTERVAL_COUNT = 8
MAX_SHORT_INTERVAL_SECONDS = 6 * HOUR
HALF_LIFE_SECONDS = 7 * DAY  # the statistics decay, to adapt to a new report rate


class ReportIntervalEstimator(Schema, array_like=True):
    """Immutable statistics, in seconds, of the intervals between consecutive valid live reports."""

    total_seconds: float
    recurring_interval: float  # the longest repeated interval, which ignores a single outage
    repeat_seconds: float  # how long the sensor has been repeating its value
    max_repeat_seconds: float
    max_interval: float = 0.0  # the longest recent interval, even if it occurred only once
    interval_count: int = 0
    short_interval_surplus: float = 0.0  # recent time in short intervals minus that in long ones

    @classmethod
    def create_empty(cls) -> ReportIntervalEstimator:
        return cls(0.0, 0.0, 0.0, 0.0)

    def add_interval(self, interval: float, is_repeat: bool) -> ReportIntervalEstimator:
        """Return the statistics after a report. `is_repeat` means that its value is unchanged."""
        repeat_seconds = self.repeat_seconds + interval if is_repeat else 0.0
        decay = 0.5 ** (interval / HALF_LIFE_SECONDS)
        signed_interval = math.copysign(interval, MAX_SHORT_INTERVAL_SECONDS - interval)
        return ReportIntervalEstimator(
            total_seconds=self.total_seconds + interval,
            recurring_interval=max(
                min(interval, self.max_interval), decay * self.recurring_interval
            ),
            repeat_seconds=repeat_seconds,
            max_repeat_seconds=max(repeat_seconds, self.max_repeat_seconds),
            max_interval=max(interval, decay * self.max_interval),
            interval_count=self.interval_count + 1,
            short_interval_surplus=decay * self.short_interval_surplus + signed_interval,
        )

    @property
    def is_frequent(self) -> bool:
        """Whether the sensor is known to report several times a day."""
        has_evidence = self.interval_count >= MIN_INTERVAL_COUNT and self.short_interval_surplus > 0
        return has_evidence and self.recurring_interval <= MAX_SHORT_INTERVAL_SECONDS

    def get_timeout(self, default_seconds: float, is_zero: bool) -> float:
        """Return the seconds without a report after which the sensor's value is stale.

        `default_seconds` is the minimum for an infrequent sensor, and is infinite for an input that
        only the cost formula reads. During the first day it also applies if the value `is_zero`,
        because some sensors, such as a solar panel's at night, stop reporting at zero.
        """
        if not self.is_frequent or (is_zero and self.total_seconds < DAY):
            min_timeout = default_seconds
        elif self.max_repeat_seconds >= MIN_REPEAT_FACTOR * self.recurring_interval:
            min_timeout = MIN_PERIODIC_TIMEOUT_SECONDS
        elif math.isinf(default_seconds):
            min_timeout = MIN_COST_INPUT_TIMEOUT_SECONDS
        else:
            min_timeout = MIN_ON_CHANGE_TIMEOUT_SECONDS
        return max(TIMEOUT_FACTOR * self.recurring_interval, min_timeout)
