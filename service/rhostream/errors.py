"""Exceptions whose messages are meant for the user, and formatters for those messages."""

import reprlib
from enum import StrEnum


class RhostreamError(Exception):
    """An error that the user can correct; the message says how."""


class SettingsError(RhostreamError, ValueError):
    """Invalid settings; the message names the agent and the key."""


class RefusalReason(StrEnum):
    """The `reason` of a refusal, as it appears in replies and metric labels."""

    MALFORMED = "malformed"
    UNKNOWN_KEY = "unknown_key"
    MISSING_KEY = "missing_key"
    BAD_STATE = "bad_state"
    BAD_ACTION = "bad_action"
    BAD_REWARD = "bad_reward"
    BAD_VALUE = "bad_value"
    BAD_TOPIC = "bad_topic"
    TOO_LARGE = "too_large"
    TOO_MANY_SOURCES = "too_many_sources"
    SPACES_CHANGED = "spaces_changed"
    UNKNOWN_AGENT = "unknown_agent"


class Refusal(RhostreamError, ValueError):
    """A rejected message or transition. `reason` is a value of `RefusalReason`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


_TRUNCATING_REPR = reprlib.Repr()
_TRUNCATING_REPR.maxlevel = 2
_TRUNCATING_REPR.maxstring = _TRUNCATING_REPR.maxother = 60


def format_value(value: object) -> str:
    """Format an untrusted `value`, truncated and with control characters escaped."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return _TRUNCATING_REPR.repr(value)[:200]


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"
