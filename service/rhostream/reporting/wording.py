"""The sentences that users read for each reason why an action was taken or a step was skipped."""

import math

from rhostream.controller.gaps import Gap, GapReason
from rhostream_agents.safety.action_selection import ActionReason, ActionRecord
from rhostream_agents.transitions import BY_BASELINE, NO_ACTION

_ACTION_REASONS = {
    ActionReason.LIVE_MODE: "the mode is live",
    ActionReason.FROZEN_MODE: "the mode is frozen",
    ActionReason.SHADOW_MODE: "the mode is shadow",
    ActionReason.LEARNER_TURN: "it is the learner's turn",
    ActionReason.BASELINE_TURN: "it is the rule's turn",
    ActionReason.BUDGET_EXHAUSTED: "the guard cannot afford the learner now",
    ActionReason.HELD: "it is held since its last switch",
    ActionReason.ONLY_ALLOWED: "nothing else is allowed",
    ActionReason.NO_OUTPUT: "it only watches, since it has no output",
    ActionReason.HANDED_BACK: "control was handed back to the rule",
    ActionReason.STOPPED: "the service has stopped",
}
_GAP_REASONS = {
    GapReason.DISCONNECTED: "the service was away, or not connected",
    GapReason.CLOCK_SET_BACK: "the clock was set back",
    GapReason.SETTINGS_CHANGED: "the settings changed",
    GapReason.EXECUTION_UNKNOWN: "executed was not known for most of the step",
    GapReason.STEP_TOO_LONG: "executed is {} of the step, so `every` is too long",
}


def describe_action_reason(reason: ActionReason, detail: str = "") -> str:
    """Return a sentence for `reason`. For an input fault, that is its `detail`."""
    return _ACTION_REASONS.get(reason, detail)


def describe_gap(gap: Gap) -> str:
    return _GAP_REASONS.get(gap.reason, "{}").format(gap.detail)


def describe_actor(record: ActionRecord | None) -> str:
    if record is None or record.action == NO_ACTION:
        return "nobody"
    if record.flags & BY_BASELINE:
        return "baseline"
    return "fallback" if math.isnan(record.probability) else "learner"
