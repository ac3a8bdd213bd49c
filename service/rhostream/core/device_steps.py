"""Handling of a device's `step`: the outcome of its previous action, and its next action."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rhostream.core.commits import Commit
from rhostream.core.devices import DeviceState
from rhostream.core.events import DeviceStepEvent, StepResponse
from rhostream.core.leases import LeaseAllocator
from rhostream.core.state import AgentState
from rhostream.errors import Refusal, RefusalReason
from rhostream.protocol.step_requests import StepRequest
from rhostream.protocol.transition_builder import TransitionBuilder
from rhostream.spaces.rules import build_missing_baseline_refusal
from rhostream.spaces.spaces import Spaces
from rhostream_agents.safety.action_selection import (
    ActionReason,
    ActionRecord,
    Lease,
    MissingBaselineError,
    SelectionContext,
    get_effective_mode,
    select_action,
)
from rhostream_agents.transitions import EPISODE_END, LATE, NO_ACTION, Transition


class StepResult(NamedTuple):
    response: StepResponse
    is_duplicate: bool = False
    unjoined_count: int = 0  # earlier actions that will not be learned from
    error: Refusal | None = None  # why the reward of the last action could not be computed


class Outcome(NamedTuple):
    """The outcome of a device's previous action, according to its next step request."""

    rows: Sequence[Transition] = ()
    is_joined: bool = False
    is_lost: bool = False  # the action is newly reported as unrewarded
    error: Refusal | None = None


def has_baseline(state: AgentState, source: str | None) -> bool:
    """Return whether the settings have a baseline, or `source` has ever provided one."""
    record = state.sources.get(source) if source else None
    return bool(state.settings.spaces.rules.baseline or (record and record.is_guarded))


def handle_step(
    state: AgentState,
    leases: LeaseAllocator,
    commit: Commit,
    source: str,
    request: StepRequest,
    checksum: int,
) -> StepResult:
    """Select an action and add the step to `commit`. `checksum` is the CRC-32 of the payload."""
    device = state.sources[source].device if source in state.sources else None
    timeout = state.settings.common.step_timeout
    is_within_timeout = bool(device and not device.has_timed_out(commit.time, timeout))
    if device and request.id is not None:
        response = device.find_cached_response(request.id, checksum)
        if response and (is_within_timeout or device.cached_responses[-1].checksum == checksum):
            if request.allowed and response.action not in (None, *request.allowed):
                raise Refusal(
                    RefusalReason.BAD_VALUE, "id: was used for another step; ids must be unique"
                )
            return StepResult(response, is_duplicate=True)

    outcome = Outcome()
    # After a sensor fault, the previous action is neither learned nor counted as unrewarded.
    if device and device.action_record and not request.fault:
        outcome = _join_outcome(state.settings.spaces, device, request, is_within_timeout)
    response = StepResponse(request.id, checksum, None, None)
    record = None
    if request.fault:
        record = _select_fault_action(request.fault, state, request, device)
    elif not request.flags & EPISODE_END:
        is_forfeiting = bool(outcome.is_lost and device and device.has_lease)
        record = _select_step_action(state, leases, source, request, is_forfeiting)
    if record:
        response.action = record.action
        response.probability = 1.0 if request.fault else record.probability
    flags = record.flags if record else 0
    rows = outcome.rows
    commit.add_event(
        DeviceStepEvent(source, len(rows), int(outcome.is_joined), request.state, flags, response),
        rows,
    )
    updated_device = state.sources[source].device
    leases.set_lease(source, int(bool(updated_device and updated_device.has_lease)))
    unjoined_count = outcome.is_lost + bool(request.fault and device and device.pending_action)
    return StepResult(response, unjoined_count=unjoined_count, error=outcome.error)


def _join_outcome(
    spaces: Spaces, device: DeviceState, request: StepRequest, is_within_timeout: bool
) -> Outcome:
    record = device.action_record
    builder = TransitionBuilder(spaces)
    error = None
    assert record is not None
    if is_within_timeout and (request.reward is not None or spaces.rules.reward):
        step = Transition(
            state=record.state,
            action=record.action if request.executed is None else request.executed,
            reward=math.nan if request.reward is None else request.reward,
            next_state=request.state,
            next_allowed=request.allowed,
            flags=request.flags | LATE * device.is_expired,
            duration=request.duration,
        )
        try:
            return Outcome([builder.build_transition(step, record)], is_joined=True)
        except Refusal as refusal:
            error = Refusal(refusal.reason, f"{refusal}, so the last transition is not learned")
    rows = [] if device.is_expired else [builder.build_unrewarded(record)]
    if error or request.reward is not None:  # retract: the device did report an outcome
        rows.append(builder.build_unrewarded(record, is_retraction=True))
    return Outcome(rows, is_lost=not device.is_expired, error=error)


def _select_step_action(
    state: AgentState,
    leases: LeaseAllocator,
    source: str,
    request: StepRequest,
    is_forfeiting: bool,
) -> ActionRecord:
    """Select an action. `is_forfeiting` deducts the unrewarded last step from the lease."""
    agent = state.agent
    rules = state.settings.spaces.rules
    constraints = rules.constrain_state(request.state, request.allowed, request.baseline)
    has_device = source in state.sources and state.sources[source].device
    is_guarded = constraints.baseline is not None or has_baseline(
        state, source if has_device else None
    )

    def draw_turn() -> ActionReason:
        lease = agent.guard.lease
        return leases.draw_turn(source, Lease(lease.steps - is_forfeiting, lease.share), agent.rng)

    context = SelectionContext(
        state=request.state,
        constraints=constraints,
        mode=get_effective_mode(agent.config.mode, is_guarded),
        get_distribution=state.policy_view.get_distribution,
        draw_turn=draw_turn,
        rng=agent.rng,
        suspension=ActionReason.HANDED_BACK if is_guarded and state.control.is_suspended else None,
    )
    try:
        return select_action(context)
    except MissingBaselineError as error:
        raise build_missing_baseline_refusal(error) from None


def _select_fault_action(
    fault: Refusal, state: AgentState, request: StepRequest, device: DeviceState | None
) -> ActionRecord:
    """Return the baseline or the fallback. Raise `fault` if there is neither."""
    constraints = state.settings.spaces.rules.resolve_constraints(
        request.valid_fields,
        request.allowed,
        request.baseline,
        fallback=state.settings.fallback_action,
        running_action=device.action_record.action if device and device.action_record else None,
    )
    record = select_action(SelectionContext(None, constraints))
    if record.action == NO_ACTION or request.flags & EPISODE_END:
        raise fault
    return record
