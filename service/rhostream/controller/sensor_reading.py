"""One sensor's latest value, and which retained messages replace or confirm that value."""

import copy
import math

import msgspec

from rhostream.controller.observed_range import ObservedRange
from rhostream.controller.report_intervals import ReportIntervalEstimator
from rhostream_agents.schemas import Schema


class SensorReading(Schema, array_like=True):
    """A sensor's latest reading. It is copy-on-write, because a stored tick shares it."""

    value: float  # raw; NaN if the reading is invalid
    time: float
    error: str | None
    settings_checksum: int  # identifies the sensor settings that parsed the value
    reference_keys: list[float]  # [key of the broker's retained message, last valid value]
    intervals: ReportIntervalEstimator = msgspec.field(
        default_factory=ReportIntervalEstimator.create_empty
    )
    observed_range: ObservedRange = msgspec.field(default_factory=ObservedRange)
    first_retained_key: float = math.nan
    is_retaining: bool = True  # the sensor's live messages replace the retained message

    @classmethod
    def create_empty(cls, checksum: int) -> SensorReading:
        return cls(0.0, 0.0, None, checksum, reference_keys=[math.nan] * 2)

    @property
    def key(self) -> float:
        """The comparison key of a message: infinity for any invalid value. NaN means no message."""
        return math.inf if self.error else self.value

    def is_superseded_by(self, retained_key: float, broker_time: float | None) -> bool:
        """Return whether a retained value, the first message after connecting, is newer than this.

        The broker's retained messages are complete up to `broker_time`; None if that is unknown.
        """
        if retained_key in (self.key, *self.reference_keys):
            return False
        if broker_time is None:
            return retained_key != self.first_retained_key
        return broker_time >= self.time  # otherwise the broker has restored an older state

    def is_confirmed_by(self, retained_key: float, broker_time: float | None) -> bool:
        """Return whether a retained value shows that nothing changed while disconnected."""
        is_current = broker_time is None or broker_time >= self.time
        return retained_key == self.key and self.is_retaining and is_current

    def copy_with_retained(self, retained_key: float) -> SensorReading:
        """Return a copy that records `retained_key` as the broker's retained message."""
        previous_key, last_valid_value = self.reference_keys
        has_changed = retained_key != previous_key
        reading = copy.copy(self)
        reading.reference_keys = [retained_key, last_valid_value]
        reading.is_retaining = retained_key == self.key and (self.is_retaining or has_changed)
        if math.isnan(self.first_retained_key):
            reading.first_retained_key = retained_key
        return reading
