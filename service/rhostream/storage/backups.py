"""Backups of a stored agent: to keep, to roll back to, or to move the agent to another store."""

import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from rhostream.core.state import AgentState
from rhostream.errors import RhostreamError
from rhostream.storage import agent_files
from rhostream.storage.atomic_files import create_directory, remove_abandoned_temporary_files
from rhostream.storage.encoding import FORMAT_VERSION, SnapshotParts
from rhostream.storage.recovery import (
    UnusableAgentError,
    read_history_rows,
    recover_agent,
    report_corruption,
)
from rhostream.storage.store import Store, StoreError

BACKUP_SUFFIX = ".snapshot"
RAW_DUMP_SUFFIX = ".damaged"


class _SafetyBackup(NamedTuple):
    """The backup of an agent that is about to be replaced."""

    path: Path
    state: AgentState | None  # None if the agent could not be loaded


def save_backup(store: Store, agent: str, directory: Path) -> Path:
    """Back up `agent` as of its last commit, with its history, and return the file's path.

    No snapshot of the agent may be taken meanwhile.
    """
    return _write_backup(store, _load_agent(store, agent), directory)


def restore_backup(store: Store, backup: agent_files.AgentFile, directory: Path) -> Path | None:
    """Put `backup` into `store`. Return the backup of the agent that it replaced, if any."""
    agent = backup.state.settings.name
    store.claim_agents([agent])
    previous = (
        _write_safety_backup(store, agent, directory) if agent in store.list_agents() else None
    )
    if previous and previous.state:
        _copy_control_state(previous.state, backup.state)
    store.replace_agent(agent, SnapshotParts(backup.state.create_snapshot()), backup.entries)
    return previous.path if previous else None


def reset_agent(store: Store, agent: str, directory: Path) -> Path:
    """Discard all that `agent` has learned, and return the path of its backup."""
    store.claim_agents([agent])
    previous = _write_safety_backup(store, agent, directory)
    if previous.state and previous.state.control.is_suspended:
        empty_state = AgentState(previous.state.settings)
        _copy_control_state(previous.state, empty_state)
        store.replace_agent(agent, SnapshotParts(empty_state.create_snapshot()), [])
    else:
        store.delete_agent(agent)
    return previous.path


def _load_agent(store: Store, agent: str) -> AgentState:
    try:
        recovered = recover_agent(store, agent)
        if recovered:
            recovered.state.policy_view.get_estimate()
    except StoreError:
        raise
    except Exception as error:  # a plug-in's learner may raise anything
        raise UnusableAgentError(
            f"agent {agent!r} in {store} cannot be loaded: {error!r}"
        ) from error
    if recovered is None:
        stored_names = ", ".join(store.list_agents()) or "none"
        raise RhostreamError(f"{store} has no agent {agent!r}; its agents are: {stored_names}")
    return recovered.state


def _write_backup(store: Store, state: AgentState, directory: Path) -> Path:
    agent = state.settings.name
    path = _prepare_backup_path(directory, agent, BACKUP_SUFFIX)
    entries = (row.data for row in read_history_rows(store, agent, state.history))
    with report_corruption(store, agent):
        agent_files.write_agent(path, agent, state, entries)
    return path


def _write_safety_backup(store: Store, agent: str, directory: Path) -> _SafetyBackup:
    """Back up `agent`, or dump its raw rows if they cannot be read."""
    state = None
    try:
        state = _load_agent(store, agent)
        return _SafetyBackup(_write_backup(store, state, directory), state)
    except UnusableAgentError:
        path = _prepare_backup_path(directory, agent, RAW_DUMP_SUFFIX)
        agent_files.write_file(
            path,
            header={"format": FORMAT_VERSION, "agent": agent},
            snapshot_parts=map(msgspec.msgpack.encode, store.read_snapshot_rows(agent)),
            entries=map(msgspec.msgpack.encode, store.read_log_rows(agent, -1)),
        )
        return _SafetyBackup(path, state)


def _prepare_backup_path(directory: Path, agent: str, suffix: str) -> Path:
    """Create and clean up `directory`, and return a path in it that has the current time."""
    try:
        create_directory(directory)
    except OSError as error:
        raise RhostreamError(f"cannot write to {directory}: {error.strerror}") from None
    remove_abandoned_temporary_files(directory)
    now = time.time()
    timestamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
    return directory / f"{agent}-{timestamp}{suffix}"


def _copy_control_state(current: AgentState, replacement: AgentState) -> None:
    """Copy what is never rolled back: the operator's switch, sensor values and a running hold."""
    replacement.control.is_suspended = current.control.is_suspended
    replacement.control.tick = current.control.tick
