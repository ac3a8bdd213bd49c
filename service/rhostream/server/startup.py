"""Loading of an agent from the store and its settings. It is slow, so call it in a thread."""

from functools import partial
from typing import NamedTuple

from rhostream.core.relearning import (
    apply_settings,
    get_interim_settings,
    needs_relearning,
    validate_relearning,
)
from rhostream.core.state import AgentState
from rhostream.settings.agents import AgentSettings
from rhostream.storage.recovery import LogTail, RecoveredAgent, read_history_entries, recover_agent
from rhostream.storage.store import Store
from rhostream_agents.checks import warm_up_kernels
from rhostream_agents.registry import BUILT_IN_LEARNERS


class Startup(NamedTuple):
    state: AgentState  # still under its old settings, if it has to relearn
    target_settings: AgentSettings
    tail: LogTail
    needs_snapshot: bool = True  # no current-format snapshot has these settings
    needs_plans: bool = False  # the agent was migrated from a format without plans
    stored_discovery_prefix: str | None = None


def load_agent(store: Store, settings: AgentSettings) -> Startup:
    recovery = recover_and_check(store, settings)
    if recovery is None:
        startup = Startup(AgentState(settings), settings, LogTail())
    else:
        state = recovery.state
        interim_settings = get_interim_settings(state.settings, settings)
        has_changed = interim_settings.values != state.settings.values
        startup = Startup(
            needs_snapshot=has_changed or recovery.is_migrated,
            needs_plans=recovery.is_migrated and not state.agent.plans,
            stored_discovery_prefix=state.settings.discovery_prefix,
            state=apply_settings(state, interim_settings) if has_changed else state,
            target_settings=settings,
            tail=recovery.tail,
        )
    compile_kernels(startup.state.settings)
    return startup


def recover_and_check(store: Store, settings: AgentSettings) -> RecoveredAgent | None:
    """Recover the agent. Raise if its data is corrupt, or cannot be carried over to `settings`."""
    recovery = recover_agent(store, settings.name)
    if recovery and needs_relearning(recovery.state.settings, settings):
        history = recovery.state.history
        entries = partial(read_history_entries, store, settings.name, history)
        validate_relearning(recovery.state.settings, history, settings, entries)
    return recovery


_compiled_keys: set[str] = set()


def compile_kernels(settings: AgentSettings) -> None:
    """Compile now, since compiling at the first transition would block all agents for seconds."""
    problem = settings.spaces.problem
    key = repr(
        (settings.algorithm, problem.is_tiled, problem.can_generalize, settings.config.settings)
    )
    if settings.algorithm in BUILT_IN_LEARNERS and key not in _compiled_keys:
        warm_up_kernels(settings.config)
        _compiled_keys.add(key)
