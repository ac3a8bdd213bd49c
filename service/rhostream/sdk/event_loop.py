"""A background asyncio thread, and futures through which other threads wait for it."""

import asyncio
import selectors
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import Any

from rhostream.errors import RhostreamError
from rhostream.mqtt.client import AccessDeniedError

# Unlike epoll and kqueue, poll and select have no kernel state that a forked child could corrupt.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _SelectorLoop(asyncio.SelectorEventLoop):
    """The loop type that aiomqtt requires, also on Windows."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Run `func` inline after executor shutdown, so that a flush at exit can still connect."""

        async def run_inline() -> Any:
            return func(*args)

        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:
            return self.create_task(run_inline())


class EventLoopThread:
    """A daemon thread that runs `main`, and then calls `on_exit` with its error, if any."""

    def __init__(
        self,
        main: Callable[[], Coroutine[Any, Any, None]],
        on_exit: Callable[[RhostreamError | None], None],
    ) -> None:
        self._main = main
        self._on_exit = on_exit
        self._thread = threading.Thread(target=self._run_loop, name="rhostream", daemon=True)

    @property
    def is_stopped(self) -> bool:
        return self._task.done()

    def start_loop(self) -> None:
        if self._thread.ident is not None:
            raise RhostreamError("a connection serves one `with` block; call connect again")
        self.loop = _SelectorLoop(_Selector())
        self._task = self.loop.create_task(self._main())
        self._thread.start()

    def stop_loop(self, final_callback: Callable[[], None]) -> None:
        if self._thread.ident is not None:
            self.call_soon(final_callback)
            self.call_soon(self._task.cancel)
            self._thread.join(timeout=1)

    def call_soon(self, callback: Callable[..., Any], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(callback, *arguments)

    def _run_loop(self) -> None:
        failure = None
        try:
            self.loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except AccessDeniedError as error:
            failure = error
        finally:
            self._on_exit(failure)
            remaining_tasks = asyncio.all_tasks(self.loop)
            for task in remaining_tasks:
                task.cancel()
            if remaining_tasks:
                self.loop.run_until_complete(asyncio.wait(remaining_tasks))
            self.loop.close()


class ConditionWaiters:
    """Futures that complete once their predicate or `is_interrupted` returns True."""

    def __init__(
        self, lock: AbstractContextManager[Any], is_interrupted: Callable[[], bool]
    ) -> None:
        self._lock = lock
        self._is_interrupted = is_interrupted
        self._waiters: list[tuple[Callable[[], bool], Future[None]]] = []

    def wait_until(self, predicate: Callable[[], bool]) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            self._waiters.append((predicate, future))
            self.notify_all()
        return future

    def notify_all(self) -> None:
        """Evaluate every predicate. The caller must hold the lock."""
        waiters, self._waiters = self._waiters, []
        for predicate, future in waiters:
            if not (self._is_interrupted() or predicate() or future.cancelled()):
                self._waiters.append((predicate, future))
            elif future.set_running_or_notify_cancel():
                future.set_result(None)
