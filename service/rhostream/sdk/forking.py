"""The lifecycle of a connection across `fork`, which copies no threads, and process exit."""

import os
import weakref
from collections.abc import Callable
from typing import Protocol
lazy from multiprocessing.util import Finalize

from rhostream.errors import RhostreamError
from rhostream.sdk.sender import Sender


class Forkable(Protocol):
    def _reset_after_fork(self) -> object:
        """Return the parent's resources, which the child must never finalize."""


_agents: weakref.WeakSet[Forkable] = weakref.WeakSet()
_parent_resources: list[object] = []

register_agent = _agents.add


class Lifecycle:
    """The open state of a connection. An inherited connection reconnects on its first use."""

    def __init__(self, sender: Sender, on_exit: Callable[[], None], is_inherited: bool) -> None:
        self._sender = sender
        self._on_exit = on_exit
        self._exit_hook: Finalize[None] | None = None
        self.is_open = self.needs_reconnect = is_inherited

    def open_connection(self) -> None:
        self._sender.thread.start_loop()
        self.is_open = True
        self.needs_reconnect = False
        # Unlike `atexit`, this also runs in a `multiprocessing` child.
        self._exit_hook = Finalize(None, self._on_exit, exitpriority=0)

    def reopen_connection(self) -> None:
        with self._sender.lock:
            if self.needs_reconnect:
                self.open_connection()

    def ensure_open(self) -> None:
        if not self.is_open:
            raise RhostreamError("the agent is not connected; use it inside its `with` block")
        if self.needs_reconnect:
            self.reopen_connection()

    def close_connection(self) -> None:
        self.is_open = self.needs_reconnect = False
        self._sender.stop_thread()
        if self._exit_hook:
            self._exit_hook.cancel()


def _reset_agents() -> None:
    _parent_resources.extend([agent._reset_after_fork() for agent in _agents])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_agents)
