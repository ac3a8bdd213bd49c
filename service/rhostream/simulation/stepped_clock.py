"""Simulated time for a bound agent, so that a busy machine slows a run but does not change it."""

import asyncio
import math
import time

from rhostream.server.clock import Clock
from rhostream.server.worker import Worker

POLL_SECONDS = 0.0005
START_OFFSET_SECONDS = 3.0  # the clock starts just after a full hour, so that a tick is due


class SteppedClock(Clock):
    """A clock that advances only in `advance_period`."""

    def __init__(self) -> None:
        self._time = math.floor(time.time() / 3600) * 3600 + START_OFFSET_SECONDS
        self._advanced = asyncio.Event()

    def get_time(self) -> float:
        return self._time

    async def sleep_for_seconds(self, seconds: float) -> None:
        await self._advanced.wait()
        self._advanced.clear()

    async def advance_period(self, worker: Worker) -> None:
        """Advance by one period, once every sensor has reported and any due plan is adopted."""
        controller = worker.pipeline.processor.controller
        assert controller is not None
        sensors = controller.binding.sensors
        readings = controller.inputs.readings
        while not all(name in readings and readings[name].time == self._time for name in sensors):
            await asyncio.sleep(POLL_SECONDS)
        if plan_task := worker.pipeline.plans.behavior.start_plan():
            await asyncio.shield(plan_task)
        self._time += controller.binding.step_seconds
        self._advanced.set()
