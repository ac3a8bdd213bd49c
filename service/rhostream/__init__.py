"""Online reinforcement learning for systems that never stop."""

from typing import Any

# These are lazy so that a program that only calls `connect` loads neither numba nor SciPy, and
# because Gymnasium is slow to import.
lazy from rhostream.core.decisions import Decision
lazy from rhostream.errors import Refusal, RhostreamError, SettingsError
lazy from rhostream.sdk.agents import Agent, SyncAgent, connect, connect_sync
lazy from rhostream.sdk.local import LocalAgent, load_agent, make_agent
lazy from rhostream.sdk.session import NotStored, Unavailable
lazy from rhostream_envs.loading import make_env as _make_env

__all__ = [
    "Agent",
    "Decision",
    "LocalAgent",
    "NotStored",
    "Refusal",
    "RhostreamError",
    "SettingsError",
    "SyncAgent",
    "Unavailable",
    "connect",
    "connect_sync",
    "load_agent",
    "make_agent",
    "make_env",
]


def __dir__() -> list[str]:
    return __all__


def make_env(name: str, /, **arguments: Any) -> Any:
    """Load a built-in name, a plug-in's name, a Gymnasium id, `module:Class` or `file.py:Class`."""
    return _make_env(name, **arguments)
