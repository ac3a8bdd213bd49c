"""Runs of a bound agent's steps that were not learned."""

import re
from enum import IntEnum

from rhostream_agents.schemas import Schema

_NUMBER = re.compile(r"(?<![\w'])-?\d[\d.e+-]*|(?<=')-?\d[\d.]*")


class GapReason(IntEnum):
    """Why steps were not learned. The values are stored, so they must not change."""

    UNRECORDED = 0
    DISCONNECTED = 1
    CLOCK_SET_BACK = 2
    SETTINGS_CHANGED = 3
    INPUT_FAULT = 4
    EXECUTION_UNKNOWN = 5
    STEP_TOO_LONG = 6
    REWARD_FAULT = 7


class Gap(Schema, array_like=True):
    start: float
    end: float
    step_count: int
    detail: str  # such as the inputs at fault, with their values
    reason: GapReason = GapReason.UNRECORDED

    @property
    def summary(self) -> str:
        """`detail` without its numbers, so that repeats of one fault can be grouped."""
        return _NUMBER.sub("…", self.detail)

    def is_continued_by(self, other: Gap) -> bool:
        return (self.end, self.reason, self.summary) == (other.start, other.reason, other.summary)
