"""Rejection of error codes and outliers from a sensor that has no `valid` range."""

import copy
import math

from rhostream_agents.error_codes import ERROR_CODES, is_near_range
from rhostream_agents.schemas import Schema

MIN_READING_COUNT = 3  # outlier detection is disabled with fewer readings
MIN_MAGNITUDE = 10.0  # prevents false outliers after readings near 0
# Distances from the range, in multiples of its magnitude. Loads and concentrations spike upward.
MAX_DISTANCE_ABOVE = 25.0
MAX_DISTANCE_BELOW = 10.0
# CONFIRMATION_COUNT distinct outliers within CONFIRMATION_RATIO of each other can extend the range.
CONFIRMATION_COUNT = 3
CONFIRMATION_RATIO = 4.0


class ObservedRange(Schema, array_like=True):
    """The immutable range of a sensor's accepted readings, before scaling."""

    low: float = math.inf
    high: float = -math.inf
    reading_count: int = 0  # saturates at MIN_READING_COUNT
    outliers: tuple[float, ...] = ()  # recent, distinct and of similar size
    has_recovered: bool = False  # a normal value has arrived since the first of `outliers`

    def add_reading(self, value: float) -> tuple[ObservedRange, str | None]:
        """Return the range after `value`, and why `value` is invalid, or None."""
        if (
            self.low <= value <= self.high
            and self.reading_count == MIN_READING_COUNT
            and not self.outliers
        ):
            return self, None
        if value in ERROR_CODES and not is_near_range(value, self.low, self.high):
            return self, f"is {value:.10g}, which is a sensor's error code"
        if not self._is_outlier(value):
            return self._extend_range(value, self.outliers), None
        similar_outliers = [
            outlier
            for outlier in self.outliers
            if 1 / CONFIRMATION_RATIO <= outlier / value <= CONFIRMATION_RATIO and outlier != value
        ]
        outliers = (*similar_outliers, value)[-CONFIRMATION_COUNT:]
        has_recovered = self.has_recovered and (bool(similar_outliers) or value in self.outliers)
        # Accept outliers that vary and alternate with normal values, as a switched load's do.
        if has_recovered and len(outliers) == CONFIRMATION_COUNT:
            return self._extend_range(value, ()), None
        error = (
            f"is {value:.10g}, far outside its earlier range of {self.low:g} to {self.high:g}; "
            "if that is real, set `valid`"
        )
        return copy.replace(self, outliers=outliers, has_recovered=has_recovered), error

    def _is_outlier(self, value: float) -> bool:
        if self.reading_count < MIN_READING_COUNT or self.low == self.high == 0:
            return False
        magnitude = max(abs(self.low), abs(self.high), MIN_MAGNITUDE)
        min_value = self.low - MAX_DISTANCE_BELOW * magnitude
        return not min_value <= value <= self.high + MAX_DISTANCE_ABOVE * magnitude

    def _extend_range(self, value: float, outliers: tuple[float, ...]) -> ObservedRange:
        return ObservedRange(
            low=min(self.low, value),
            high=max(self.high, value),
            reading_count=min(self.reading_count + 1, MIN_READING_COUNT),
            outliers=outliers,
            has_recovered=bool(outliers),
        )
