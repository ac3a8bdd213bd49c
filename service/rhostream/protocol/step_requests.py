"""A device's `step` message: its current state, and the reward of its previous action."""

from contextlib import suppress
from typing import Any, NamedTuple

from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.protocol.sensor_payloads import get_value_at_path, is_missing_value
from rhostream.protocol.transitions import read_duration, read_flags, validate_keys
from rhostream.spaces.error_codes import is_error_code
from rhostream.spaces.spaces import Spaces
from rhostream_agents.error_codes import ERROR_CODES
from rhostream_agents.transitions import EPISODE_END, AllowedActions, Array, State

MAX_ID_BYTES = 64
_KEYS = frozenset(
    [
        "state",
        "reward",
        "id",
        "allowed",
        "executed",
        "baseline",
        "duration",
        "terminated",
        "truncated",
        "meta",
    ]
)


class StepRequest(NamedTuple):
    state: State  # empty if `fault` is set
    reward: float | None
    id: str | int | None
    allowed: AllowedActions
    executed: int | None
    baseline: int | None
    flags: int
    duration: float
    fault: Refusal | None  # why the state or reward is unusable
    valid_fields: dict[str, float]  # if `fault` is set, the raw values of the valid fields


def read_step_request(spaces: Spaces, message: Any, ranges: Array) -> StepRequest:
    """Validate a decoded step. `ranges` has each field's observed minimum and maximum."""
    if type(message) is not dict:
        raise Refusal(
            RefusalReason.MALFORMED, f"a step is a map with a state, not {format_value(message)}"
        )
    validate_keys(message, _KEYS, ("state",))
    flags = read_flags(message)
    executed = message.get("executed")
    allowed = None if flags & EPISODE_END and not message.get("allowed") else message.get("allowed")
    allowed = spaces.encode_allowed(allowed)
    has_reward = message.get("reward") is not None if spaces.rules.reward else "reward" in message
    state: State = ()
    reward = None
    fault = None
    try:
        state = spaces.encode_state(message["state"])
        has_baseline = message.get("baseline") is not None or spaces.rules.baseline
        if has_baseline and not ERROR_CODES.isdisjoint(state):
            _reject_error_codes(spaces, state, ranges)
        reward = spaces.parse_reward(message["reward"]) if has_reward else None
    except Refusal as refusal:
        if refusal.reason == RefusalReason.BAD_REWARD and not is_missing_value(message["reward"]):
            raise
        state = ()
        fault = refusal
    return StepRequest(
        state=state,
        reward=reward,
        id=read_id(message),
        allowed=allowed,
        executed=None if executed is None else spaces.encode_action(executed, "executed"),
        baseline=spaces.encode_baseline(message.get("baseline"), allowed),
        flags=flags,
        duration=read_duration(message),
        fault=fault,
        valid_fields=_extract_valid_fields(spaces, message["state"], ranges) if fault else {},
    )


def _reject_error_codes(spaces: Spaces, state: State, ranges: Array) -> None:
    for (name, field), raw, observed_range in zip(
        spaces.fields.items(), state, ranges, strict=True
    ):
        if is_error_code(field, raw, *observed_range):
            raise Refusal(
                RefusalReason.BAD_STATE, f"state.{name}: {raw:.10g} is a sensor's error code"
            )


def _extract_valid_fields(spaces: Spaces, state: Any, ranges: Array) -> dict[str, float]:
    raw_values = {}
    if not isinstance(state, dict):
        field_values = state if isinstance(state, list) else [state]
        state = dict(zip(spaces.fields, field_values, strict=False))
    for (name, field), observed_range in zip(spaces.fields.items(), ranges, strict=True):
        with suppress(ValueError):
            raw = field.encode_value(get_value_at_path(state, name))
            if not is_error_code(field, raw, *observed_range):
                raw_values[name] = raw
    return raw_values


def read_id(message: dict[str, Any]) -> str | int | None:
    value = message.get("id")
    if value is None or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is str and value.isprintable() and len(value.encode()) <= MAX_ID_BYTES:
        return value
    problem = f"is not a whole number, or a string of at most {MAX_ID_BYTES} bytes"
    raise Refusal(RefusalReason.BAD_VALUE, f"id: {format_value(value)} {problem}")
