"""Action selection for a bound agent at a tick."""

import copy

from rhostream.controller.tick_controller import TICK_SOURCE, TickObservation
from rhostream.core.leases import LeaseAllocator
from rhostream.core.state import AgentState
from rhostream_agents.safety.action_selection import (
    ActionReason,
    ActionRecord,
    SelectionContext,
    get_effective_mode,
    select_action,
)


def get_successor(state: AgentState) -> str | None:
    """Return the actor that takes control while the learner is disabled, or None."""
    settings = state.settings
    if settings.binding is None:
        has_baseline = settings.spaces.rules.baseline or state.agent.guard.has_baseline
        return "baseline" if has_baseline else None
    if settings.spaces.rules.baseline or settings.binding.output is None:
        return "baseline"
    return None if settings.fallback_action is None else "fallback"


def select_tick_action(
    state: AgentState, observation: TickObservation, leases: LeaseAllocator
) -> ActionRecord:
    agent = state.agent
    assert state.settings.binding is not None
    if state.settings.binding.output is None:
        return select_passive_action(observation)
    is_handed_back = observation.state and state.control.is_suspended and get_successor(state)
    context = SelectionContext(
        state=observation.state,
        constraints=observation.constraints,
        mode=get_effective_mode(agent.config.mode, bool(state.settings.spaces.rules.baseline)),
        get_distribution=state.policy_view.get_distribution,
        draw_turn=lambda: leases.draw_turn(TICK_SOURCE, agent.guard.lease, agent.rng),
        rng=agent.rng,
        suspension=ActionReason.HANDED_BACK if is_handed_back else None,
    )
    return select_action(context)


def select_passive_action(observation: TickObservation) -> ActionRecord:
    """Return the assumed action of a system without an output, until it reports the actual one."""
    if observation.state is None:
        return select_action(SelectionContext(None))
    constraints = copy.replace(observation.constraints, fallback=0)
    return select_action(
        SelectionContext(observation.state, constraints, suspension=ActionReason.NO_OUTPUT)
    )
