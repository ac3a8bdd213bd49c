"""The timing of a bound agent's ticks."""

from collections.abc import Callable

from rhostream.controller.tick_controller import TickController
from rhostream.server.clock import Clock

WARM_UP_SECONDS = 1.0  # lets retained values arrive between connecting and the first tick
MAX_SLEEP_SECONDS = 1.0  # so that the timer follows clock adjustments and new settings
MAX_LATENESS_PERIOD_FRACTION = 0.5  # a later tick is skipped, since the next is nearer


class TickTimer:
    def __init__(
        self,
        clock: Clock,
        get_controller: Callable[[], TickController | None],
        on_tick_due: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._get_controller = get_controller
        self._on_tick_due = on_tick_due
        self._connect_time: float | None = None

    def set_connected(self, is_connected: bool) -> None:
        self._connect_time = self._clock.get_time() if is_connected else None
        # Record only a disconnect: on connecting, retained values may already have arrived.
        if not is_connected and (controller := self._get_controller()):
            controller.record_disconnect()

    def get_due_tick(self, now: float) -> float | None:
        """Return the time of the tick to run `now`, if any. A missed tick is skipped."""
        if (controller := self._get_controller()) is None:
            return None
        controller.sync_clock(now)
        if self._connect_time is None:
            return None
        self._connect_time = min(self._connect_time, now)
        tick_time = controller.get_latest_tick_time(now)
        period = controller.binding.step_seconds
        is_warm = tick_time - self._connect_time >= min(WARM_UP_SECONDS, period)
        is_timely = now - tick_time < MAX_LATENESS_PERIOD_FRACTION * period
        return tick_time if is_warm and controller.is_new_tick(tick_time) and is_timely else None

    async def run(self) -> None:
        while True:
            now = self._clock.get_time()
            delay_seconds = MAX_SLEEP_SECONDS
            if controller := self._get_controller():
                if self.get_due_tick(now) is not None:
                    self._on_tick_due()
                next_tick_time = (
                    controller.get_latest_tick_time(now) + controller.binding.step_seconds
                )
                delay_seconds = next_tick_time + controller.read_delay - now
            await self._clock.sleep_for_seconds(min(delay_seconds, MAX_SLEEP_SECONDS))
