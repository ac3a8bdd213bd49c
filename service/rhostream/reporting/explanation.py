"""The action that an agent would select in a state, the reason, and per-action statistics."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from rhostream.core.state import AgentState
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.reporting.constraints import ConstraintResolver
from rhostream.reporting.records import decode_states
from rhostream.reporting.status import Status
from rhostream.reporting.wording import describe_action_reason
from rhostream.settings.binding import HOLD_TICKS_FIELD
from rhostream.spaces.rules import LAST_ACTION
from rhostream.spaces.spaces import Spaces
from rhostream_agents.policy_view import NOTE_FORBIDDEN
from rhostream_agents.safety.action_selection import (
    LEARNER_REASONS,
    SUSPENSIONS,
    ActionReason,
    Constraints,
    Mode,
    SelectionContext,
    get_learner_distribution,
    select_action,
)
from rhostream_agents.settings import format_suggestion
from rhostream_agents.transitions import BY_BASELINE, NO_ACTION, Array, State
from rhostream_agents.uncertainty import Support


class Cause(StrEnum):
    """What determines the selected action. The values appear in the API."""

    BEST = "best"
    EXPLORING = "exploring"
    RULE = "the rule"
    FORBIDDEN = "forbidden"
    HELD = "held"
    FALLBACK = "the fallback"
    NOBODY = "nobody"


@dataclass(frozen=True)
class ActionSummary:
    """The statistics of one action in a state. An unavailable estimate is NaN."""

    action: Any
    value: float
    uncertainty: float
    tries: int | None
    probability: float  # the selection probability when the learner acts
    allowed: bool


@dataclass(frozen=True)
class Explanation:
    """The response of the `explain` endpoint. Actions are labels, or None if unknown."""

    state: dict[str, Any]
    action: Any  # the most probable action under the current mode and turn
    reason: Cause
    because: str
    best: Any  # the learner's greedy action
    unsure: str | None  # why `best` is unreliable
    rule: Any  # the baseline's action
    actions: list[ActionSummary]


class _Selection(NamedTuple):
    action: int | None
    reason: Cause
    description: str


def parse_state(agent: AgentState, field_values: Mapping[str, str]) -> State:
    """Return the raw state for `field_values`. The fields that `hold` adds are optional."""
    spaces = agent.settings.spaces
    for name in field_values.keys() - spaces.fields.keys():
        hint = format_suggestion(name, spaces.fields) or f"; they are: {', '.join(spaces.fields)}"
        raise Refusal(
            RefusalReason.BAD_STATE, f"state: {format_value(name)} is not one of its fields{hint}"
        )
    hold_fields = {}
    if agent.settings.binding and HOLD_TICKS_FIELD in spaces.fields:
        current_values = decode_state(spaces, agent.latest_state) if agent.latest_state else {}
        hold_fields = {LAST_ACTION: spaces.actions.get_label(0), HOLD_TICKS_FIELD: 0}
        hold_fields = {name: current_values.get(name, value) for name, value in hold_fields.items()}
    return spaces.encode_state({**hold_fields, **field_values})


def decode_state(spaces: Spaces, state: State) -> dict[str, Any]:
    return decode_states(spaces, np.array([state]))[0]


def explain_state(agent: AgentState, status: Status, state: State) -> Explanation:
    spaces = agent.settings.spaces
    constraints = ConstraintResolver(agent).resolve_constraints(state)
    support = agent.agent.learner.support(np.array([state]))
    values = agent.policy_view.get_action_values(state)
    greedy_action = agent.policy_view.get_greedy_action(state, constraints.allowed)
    context = _build_context(agent, status, state, constraints)
    probabilities = get_learner_distribution(context, state).get_probabilities(constraints.allowed)
    modal_action = max(probabilities, key=lambda a: (probabilities[a], a == greedy_action))
    selection = _explain_selection(agent, status, context) or _explain_learner_action(
        agent, state, constraints, values, greedy_action, modal_action
    )

    def get_label(action: int | None) -> Any:
        return None if action is None else spaces.actions.get_label(action)

    summaries = [
        ActionSummary(
            action=get_label(action),
            value=values.item(action),
            uncertainty=support.standard_errors.item(0, action),
            tries=None
            if math.isnan(visit_count := support.visit_counts.item(0, action))
            else round(visit_count),
            probability=probabilities.get(action, 0.0),
            allowed=action in probabilities,
        )
        for action in range(spaces.actions.size)
    ]
    return Explanation(
        state=decode_state(spaces, state),
        action=get_label(selection.action),
        reason=selection.reason,
        because=selection.description,
        best=get_label(greedy_action),
        unsure=_describe_uncertainty(support, greedy_action, mask_values(values, constraints)),
        rule=get_label(constraints.baseline),
        actions=summaries,
    )


def mask_values(values: Array, constraints: Constraints) -> Array:
    """Return `values` with NaN for each forbidden action."""
    if constraints.allowed is None:
        return values
    return np.where(np.isin(range(len(values)), constraints.allowed), values, np.nan)


def _build_context(
    agent: AgentState, status: Status, state: State, constraints: Constraints
) -> SelectionContext:
    """Return the context that `state` would have if it arrived now, in the current turn."""
    tick = agent.control.tick if agent.settings.binding else None
    turn = ActionReason.LEARNER_TURN if status.acting == "learner" else ActionReason.BASELINE_TURN
    suspension = None
    if tick and (
        tick.reason in SUSPENSIONS or not (tick.action_record and tick.action_record.state)
    ):
        suspension = tick.reason or ActionReason.INPUT_FAULT
    elif tick and tick.reason is ActionReason.BUDGET_EXHAUSTED:
        turn = tick.reason
    elif agent.settings.binding and not tick:
        suspension = ActionReason.NO_OUTPUT
    elif not tick and status.handed_back and status.acting == "baseline":
        suspension = ActionReason.HANDED_BACK
    return SelectionContext(
        state=state,
        constraints=constraints,
        mode=status.mode if status.learner_share is None else Mode.GUARDED,
        get_distribution=agent.policy_view.get_distribution,
        draw_turn=lambda: turn,
        suspension=suspension,
    )


def _explain_selection(
    agent: AgentState, status: Status, context: SelectionContext
) -> _Selection | None:
    """Return what `select_action` does in `context`; None if the learner decides."""
    constraints = context.constraints
    binding = agent.settings.binding
    if status.acting == "nobody":
        action = constraints.baseline if binding and binding.output is None else None
        return _Selection(
            action, Cause.NOBODY if action is None else Cause.RULE, status.reason or ""
        )
    if context.suspension is ActionReason.INPUT_FAULT and context.state:
        constraints = ConstraintResolver(agent).resolve_constraints(context.state, is_faulty=True)
    elif context.suspension is ActionReason.STOPPED:
        constraints = copy.replace(constraints, baseline=None)
    elif constraints.baseline is None and status.acting != "fallback":
        constraints = copy.replace(constraints, baseline=NO_ACTION)  # the caller supplies it
    record = select_action(copy.replace(context, constraints=constraints))
    if record.reason in LEARNER_REASONS:
        return None
    action = None if record.action == NO_ACTION else record.action
    description = describe_action_reason(record.reason, status.reason or "")
    if record.reason in (ActionReason.HELD, ActionReason.ONLY_ALLOWED):
        assert constraints.allowed is not None
        reason = Cause.HELD if constraints.is_held else Cause.FORBIDDEN
        return _Selection(constraints.allowed[0], reason, description)
    if record.flags & BY_BASELINE:
        return _Selection(action, Cause.RULE, description)
    return _Selection(action, Cause.NOBODY if action is None else Cause.FALLBACK, description)


def _explain_learner_action(
    agent: AgentState,
    state: State,
    constraints: Constraints,
    values: Array,
    greedy_action: int | None,
    modal_action: int,
) -> _Selection:
    if modal_action == greedy_action:
        is_better = values > values[greedy_action]
        if greedy_action != agent.policy_view.get_greedy_action(state, None) and is_better.any():
            return _Selection(greedy_action, Cause.FORBIDDEN, NOTE_FORBIDDEN)
        if (mask_values(values, constraints) > values[greedy_action]).any():
            return _Selection(greedy_action, Cause.BEST, agent.policy_view.get_demotion_note(state))
        return _Selection(greedy_action, Cause.BEST, "the learner ranks it first")
    if modal_action == constraints.baseline:
        description = "the learner knows no reason to leave the rule here"
        return _Selection(modal_action, Cause.RULE, description)
    description = "it may still turn out to be the best"
    if greedy_action is None:
        description = "it has nothing to recommend, and picks at random"
    return _Selection(modal_action, Cause.EXPLORING, description)


def _describe_uncertainty(support: Support, greedy_action: int | None, values: Array) -> str | None:
    if greedy_action is None:
        return None
    if support.has_few_visits(np.array([greedy_action])).item():
        return f"it has seldom been tried {'near' if support.is_pooled else 'in'} this state"
    if support.has_near_tie(np.array([greedy_action]), values[None]).item():
        return "another action may be as good"
    return None
