"""Priority for a device that waits for its action over other agents' bulk work."""

import asyncio
import math
import time
from typing import NamedTuple

MAX_YIELD_SECONDS = 0.003  # so that busy devices cannot starve the bulk work
LOW_LATENCY_SECONDS_AFTER_STEP = 60


class BatchLimits(NamedTuple):
    commit_bytes: int
    learning_steps: int  # between two yields to the event loop


LOW_LATENCY_LIMITS = BatchLimits(commit_bytes=64 * 2**10, learning_steps=250)
HIGH_THROUGHPUT_LIMITS = BatchLimits(commit_bytes=400 * 2**10, learning_steps=12_000)


class StepPriority:
    def __init__(self) -> None:
        self._waiting_agents: set[str] = set()  # agents with a pending step
        self._steps_completed: asyncio.Future[None] | None = None
        self._last_step_time = -math.inf

    def begin_step(self, agent: str) -> None:
        self._waiting_agents.add(agent)
        self._last_step_time = time.monotonic()

    def end_step(self, agent: str) -> None:
        self._waiting_agents.discard(agent)
        if not self._waiting_agents and self._steps_completed is not None:
            self._steps_completed.set_result(None)
            self._steps_completed = None

    def is_only_waiter(self, agent: str) -> bool:
        """Return whether only `agent` has a pending step, so that no other shares its commit."""
        return len(self._waiting_agents) == 1 and agent in self._waiting_agents

    @property
    def batch_limits(self) -> BatchLimits:
        has_devices = time.monotonic() - self._last_step_time <= LOW_LATENCY_SECONDS_AFTER_STEP
        return LOW_LATENCY_LIMITS if has_devices else HIGH_THROUGHPUT_LIMITS

    async def yield_to_steps(self, blocked_agent: str | None = None) -> None:
        """Yield to pending steps, unless one is for `blocked_agent`, which the caller blocks."""
        # The loop's first iteration only polls the sockets; their readers run before the second.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        if self._waiting_agents and blocked_agent not in self._waiting_agents:
            self._steps_completed = (
                self._steps_completed or asyncio.get_running_loop().create_future()
            )
            await asyncio.wait([self._steps_completed], timeout=MAX_YIELD_SECONDS)
