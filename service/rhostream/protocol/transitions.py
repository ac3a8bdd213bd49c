"""Parsing and validation of one transition, from a message or from Python arguments."""

import math
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from rhostream import limits
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.spaces.fields import parse_finite_float, unwrap_scalar
from rhostream.spaces.spaces import Spaces
from rhostream_agents.settings import format_suggestion
from rhostream_agents.transitions import TERMINATED, TRUNCATED, Transition

REQUIRED_KEYS = ("state", "action", "reward", "next_state")
_REQUIRED_KEYS_WITH_FORMULA = ("state", "action", "next_state")
OPTIONAL_KEYS = frozenset(
    ["next_action", "next_allowed", "terminated", "truncated", "duration", "meta"]
)
_ALLOWED_KEYS = frozenset([*REQUIRED_KEYS, *OPTIONAL_KEYS, "run", "seq"])
_UNKNOWN_KEY_HINTS = {
    "done": " (use 'terminated' or 'truncated')",
    "action": " (the service knows the last action it sent; if another ran, set 'executed')",
}


class SequencePosition(NamedTuple):
    run: str
    seq: int


def validate_keys(
    message: Mapping[str, Any], allowed_keys: Set[str], required_keys: tuple[str, ...] = ()
) -> None:
    if not message.keys() <= allowed_keys:
        key = next(key for key in message if key not in allowed_keys)
        hint = _UNKNOWN_KEY_HINTS.get(key) or format_suggestion(key, allowed_keys)
        raise Refusal(RefusalReason.UNKNOWN_KEY, f"{format_value(key)} is not a known key{hint}")
    for key in required_keys:
        if key not in message:
            raise Refusal(RefusalReason.MISSING_KEY, f"{key}: is missing")


def read_transition(spaces: Spaces, message: Any) -> tuple[Transition, SequencePosition | None]:
    """Return the transition in a decoded message, and its position if it has `run` and `seq`."""
    if type(message) is list and len(message) > 1 and type(message[1]) in (list, dict):
        raise Refusal(RefusalReason.MALFORMED, "send each transition as a message of its own")
    if type(message) is list and len(message) == 4:
        return make_transition(spaces, *message), None
    if type(message) is not dict:
        raise Refusal(
            RefusalReason.MALFORMED,
            f"a transition is a map or [state, action, reward, next_state], "
            f"not {format_value(message)}",
        )
    required_keys = _REQUIRED_KEYS_WITH_FORMULA if spaces.rules.reward else REQUIRED_KEYS
    validate_keys(message, _ALLOWED_KEYS, required_keys)
    state = message["state"]
    action = message["action"]
    reward = message.get("reward")
    if len(message) == len(REQUIRED_KEYS) and reward is not None:
        return make_transition(spaces, state, action, reward, message["next_state"]), None
    transition = make_transition(spaces, state, action, reward, message["next_state"], message)
    return transition, read_position(message)


def make_transition(
    spaces: Spaces,
    state: Any,
    action: Any,
    reward: Any,
    next_state: Any,
    optional_fields: Mapping[str, Any] | None = None,
) -> Transition:
    """Return the validated transition. Its reward is NaN if the reward formula must compute it."""
    transition = Transition(
        spaces.encode_state(state),
        spaces.encode_action(action),
        math.nan if reward is None and spaces.rules.reward else spaces.parse_reward(reward),
        spaces.encode_state(next_state, "next_state"),
    )
    if optional_fields:
        _set_optional_fields(spaces, transition, optional_fields)
    return transition


def _set_optional_fields(
    spaces: Spaces, transition: Transition, optional_fields: Mapping[str, Any]
) -> None:
    transition.flags |= read_flags(optional_fields)
    if (next_action := optional_fields.get("next_action")) is not None:
        transition.next_action = spaces.encode_action(next_action, "next_action")
    # Ignore `next_allowed` in a terminal state, where simulators often allow no action.
    if "next_allowed" in optional_fields and not transition.flags & TERMINATED:
        transition.next_allowed = spaces.encode_allowed(
            optional_fields["next_allowed"], "next_allowed"
        )
    if "duration" in optional_fields:
        transition.duration = read_duration(optional_fields)


def read_flags(message: Mapping[str, Any]) -> int:
    flags = 0
    for key, bit in (("terminated", TERMINATED), ("truncated", TRUNCATED)):
        value = message.get(key, False)
        if value is not False:
            value = unwrap_scalar(value)
            if type(value) not in (bool, int) or value not in (0, 1):
                raise Refusal(
                    RefusalReason.BAD_VALUE, f"{key}: {format_value(value)} is not true or false"
                )
            flags |= bit * value
    return flags


def read_duration(message: Mapping[str, Any]) -> float:
    low, high = limits.DURATION_RANGE
    try:
        duration = parse_finite_float(message.get("duration", 1.0))
    except ValueError as error:
        raise Refusal(RefusalReason.BAD_VALUE, f"duration: {error}") from None
    if not low <= duration <= high:
        raise Refusal(
            RefusalReason.BAD_VALUE, f"duration: {duration:g} is outside {low:g} to {high:g}"
        )
    return duration


def read_position(message: Mapping[str, Any]) -> SequencePosition | None:
    if "run" not in message and "seq" not in message:
        return None
    if "run" not in message or "seq" not in message:
        missing_key = "seq" if "run" in message else "run"
        raise Refusal(
            RefusalReason.MISSING_KEY, f"{missing_key}: is missing; run and seq go together"
        )
    return SequencePosition(read_run(message["run"]), read_count(message, "seq"))


def read_run(run: Any) -> str:
    if (
        not isinstance(run, str)
        or not 0 < len(run) <= limits.MAX_NAME_LENGTH
        or not run.isprintable()
    ):
        requirement = f"is not a string of 1 to {limits.MAX_NAME_LENGTH} printable characters"
        raise Refusal(RefusalReason.BAD_VALUE, f"run: {format_value(run)} {requirement}")
    return run


def read_count(message: Mapping[str, Any], key: str) -> int:
    value = unwrap_scalar(message.get(key, 0))
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value <= limits.MAX_SEQ:
        raise Refusal(
            RefusalReason.BAD_VALUE,
            f"{key}: {format_value(value)} is not a whole number, 0 or more",
        )
    return value
