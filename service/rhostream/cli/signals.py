"""Signal handling for a command's coroutine."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

CANCEL_TIMEOUT_SECONDS = 8
EXIT_TIMEOUT_SECONDS = 15


def run_until_stopped(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run `main` with an event that Ctrl-C or SIGTERM sets.

    If `main` does not return in time, it is cancelled. If it still blocks, the process exits,
    which is safe because everything that was acknowledged is on disk.
    """
    exit_timer = threading.Timer(EXIT_TIMEOUT_SECONDS, _force_exit)
    exit_timer.daemon = True

    async def run_main() -> None:
        loop = asyncio.get_running_loop()
        stop = asyncio.Event()
        task = asyncio.ensure_future(main(stop))

        def request_stop() -> None:
            loop.call_later(0 if stop.is_set() else CANCEL_TIMEOUT_SECONDS, task.cancel)
            stop.set()

        def handle_signal(*_: object) -> None:
            with suppress(RuntimeError):  # the timer has already been started
                exit_timer.start()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(request_stop)

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, handle_signal)
        try:
            await task
        except asyncio.CancelledError as error:
            raise SystemExit("\n".join(["interrupted", *getattr(error, "__notes__", [])])) from None

    # aiomqtt needs the selector loop, which is not the default on Windows.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(run_main())


def _force_exit() -> None:
    print(
        f"still busy {EXIT_TIMEOUT_SECONDS} s after being asked to stop; exiting", file=sys.stderr
    )
    os._exit(1)
