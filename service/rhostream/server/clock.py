"""The service's source of time."""

import asyncio
import time


class Clock:
    """The wall clock. A simulation may substitute a subclass."""

    def get_time(self) -> float:
        return time.time()

    async def sleep_for_seconds(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
