"""The asyncio and blocking clients of an agent that learns in a service."""

import asyncio
import time
from typing import Any, Self

from rhostream.sdk.flow_control import Waits
from rhostream.sdk.outbox_writer import MAX_OPEN_ROWS
from rhostream.sdk.session import Session, block_on

POLL_SECONDS = 0.03


class Agent(Session):
    """An asynchronous context manager. Leaving the block waits until everything is stored."""

    _calls_since_yield = 0

    async def __aenter__(self) -> Self:
        try:
            await _await_all(self._open_session())
        except BaseException:
            self._lifecycle.close_connection()
            raise
        return self

    async def __aexit__(
        self, _type: object, error: BaseException | None, _traceback: object
    ) -> None:
        try:
            await _await_all(self._close_session(error))
        finally:
            await asyncio.to_thread(self._lifecycle.close_connection)

    async def observe(
        self, state: Any, action: Any, reward: Any, next_state: Any, **optional: Any
    ) -> None:
        """Queue one transition for sending. If this raises, the transition was not queued."""
        self._calls_since_yield += 1
        if self._calls_since_yield >= MAX_OPEN_ROWS:
            self._calls_since_yield = 0
            await asyncio.sleep(0)  # or a tight loop would starve the caller's other tasks
        if self._flow.must_wait():
            await _await_all(self._wait_for_capacity(1))
        self._observe_transition(state, action, reward, next_state, optional)

    async def observe_many(
        self, states: Any, actions: Any, rewards: Any, next_states: Any, **optional: Any
    ) -> None:
        """Queue consecutive transitions, given as arrays or lists."""
        await asyncio.sleep(0)
        await _await_all(self._observe_batch(states, actions, rewards, next_states, optional))

    async def observe_vector(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        autoreset: bool = True,
    ) -> None:
        """Queue one step of a vector environment, except for copies that only reset."""
        columns = states, actions, rewards, next_states, terminated, truncated
        await asyncio.sleep(0)
        await _await_all(self._observe_vector(columns, info, autoreset))

    async def flush(self) -> None:
        """Wait until the service has stored and learned everything so far."""
        await _await_all(self._flush_buffers(self._options.timeout_seconds))

    async def wait_for_plan(self) -> None:
        """Wait while the policy's plan is overdue, so that a simulator does not outrun it."""
        for _ in self._flow.poll_overdue_plan():
            await asyncio.sleep(POLL_SECONDS)


class SyncAgent(Session):
    """A context manager. Leaving the block waits until everything is stored."""

    def __enter__(self) -> Self:
        try:
            block_on(self._open_session())
        except BaseException:
            self._lifecycle.close_connection()
            raise
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close_blocking(error)

    def observe(
        self, state: Any, action: Any, reward: Any, next_state: Any, **optional: Any
    ) -> None:
        """Queue one transition for sending. If this raises, the transition was not queued."""
        if self._flow.must_wait():
            block_on(self._wait_for_capacity(1))
        self._observe_transition(state, action, reward, next_state, optional)

    def observe_many(
        self, states: Any, actions: Any, rewards: Any, next_states: Any, **optional: Any
    ) -> None:
        """Queue consecutive transitions, given as arrays or lists."""
        block_on(self._observe_batch(states, actions, rewards, next_states, optional))

    def observe_vector(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        autoreset: bool = True,
    ) -> None:
        """Queue one step of a vector environment, except for copies that only reset."""
        columns = states, actions, rewards, next_states, terminated, truncated
        block_on(self._observe_vector(columns, info, autoreset))

    def flush(self) -> None:
        """Wait until the service has stored and learned everything so far."""
        block_on(self._flush_buffers(self._options.timeout_seconds))

    def wait_for_plan(self) -> None:
        """Wait while the policy's plan is overdue, so that a simulator does not outrun it."""
        for _ in self._flow.poll_overdue_plan():
            time.sleep(POLL_SECONDS)


async def _await_all(waits: Waits) -> None:
    for future in waits:
        await asyncio.wrap_future(future)


connect = Agent
connect_sync = SyncAgent
