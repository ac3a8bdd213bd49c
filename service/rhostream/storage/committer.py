"""Group commit: the store's thread writes the pending entries of all agents in one transaction."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rhostream.storage.store import Append, Store, Write

logger = logging.getLogger(__name__)

STALL_TIMEOUT_SECONDS = 5
STALL_POLL_SECONDS = 0.5
MAX_LOOP_BLOCKING_SECONDS = 0.001


class _Job(NamedTuple):
    operation: Write | Callable[[], Any]
    future: asyncio.Future[Any]


class _Outcome(NamedTuple):
    futures: list[asyncio.Future[Any]]
    result: Any
    error: Exception | None

    def resolve_futures(self) -> None:
        for future in self.futures:
            if future.done():
                continue
            if self.error is None:
                future.set_result(self.result)
            else:
                future.set_exception(self.error)


class Committer:
    """Runs the operations on `store` in its own thread, and resolves their futures on the loop."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.active_snapshot_count = 0
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()  # None stops the thread
        self._outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._was_last_job_fast = False
        self._is_loop_blocking = False
        self._thread = threading.Thread(target=self._process_jobs, name="store", daemon=True)
        self._thread.start()

    def submit_write(self, write: Write, is_urgent: bool = False) -> asyncio.Future[None]:
        """Queue `write`. If `is_urgent` and the store is fast and idle, block briefly for it.

        Waking the event loop instead would add about half to the latency of a fast commit.
        """
        future = self._loop.create_future()
        self._is_loop_blocking = is_urgent and self._was_last_job_fast and self._busy_since is None
        self._jobs.put(_Job(write, future))
        if self._is_loop_blocking:
            with suppress(queue.Empty):
                self._outcomes.get(timeout=MAX_LOOP_BLOCKING_SECONDS).resolve_futures()
            self._is_loop_blocking = False
            self._resolve_outcomes()
        return future

    def submit_call[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Queue `function` to run in the store's thread, between two commits."""
        future = self._loop.create_future()
        self._jobs.put(_Job(function, future))
        return future

    @property
    def stall_message(self) -> str | None:
        """A message if the store has stalled, which can last indefinitely without an error."""
        busy_since = self._busy_since
        if busy_since is None or time.monotonic() - busy_since < STALL_TIMEOUT_SECONDS:
            return None
        return (
            f"the store at {self.store} has not answered for over {STALL_TIMEOUT_SECONDS} s; "
            f"{self.store.stall_hint}"
        )

    async def monitor_stalls(self) -> None:
        """Log when the store stalls, and when it recovers."""
        previous_message = None
        while True:
            if (message := self.stall_message) != previous_message:
                level = logging.ERROR if message else logging.INFO
                logger.log(level, message or "the store has recovered")
            previous_message = message
            await asyncio.sleep(STALL_POLL_SECONDS)

    def close(self) -> None:
        """Stop the thread and close the store, without waiting for a stalled store."""
        self._jobs.put(None)
        self._thread.join(timeout=0 if self.stall_message else STALL_TIMEOUT_SECONDS)

    def _process_jobs(self) -> None:
        while True:
            jobs = [self._jobs.get()]
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            writes = {j.future: j.operation for j in jobs if j and isinstance(j.operation, Write)}
            if writes:
                self._commit_writes(writes)
                # If the task fails, the next write reports the cause.
                if task := self.store.take_maintenance_task():
                    self._run_operation([], task)
            for job in jobs:
                if job is None:
                    with self.store.lock:
                        self.store.close()
                    return
                if not isinstance(job.operation, Write):
                    self._run_operation([job.future], job.operation)

    def _commit_writes(self, writes: dict[asyncio.Future[Any], Write]) -> None:
        """Commit all appends together, and each snapshot alone, because its encoding can fail."""
        appends = {future: write for future, write in writes.items() if isinstance(write, Append)}
        if appends:
            self._run_operation(list(appends), self.store.commit_writes, list(appends.values()))
        for future, write in writes.items():
            if future not in appends:
                self._run_operation([future], self.store.commit_writes, [write])

    def _run_operation(
        self, futures: list[asyncio.Future[Any]], operation: Callable[..., Any], *arguments: Any
    ) -> None:
        start_time = self._busy_since = time.monotonic()
        try:
            with self.store.lock:
                outcome = _Outcome(futures, operation(*arguments), None)
        except Exception as error:
            outcome = _Outcome(futures, None, error)
        self._busy_since = None
        self._was_last_job_fast = time.monotonic() - start_time < MAX_LOOP_BLOCKING_SECONDS
        self._outcomes.put(outcome)
        if not self._is_loop_blocking:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._resolve_outcomes)

    def _resolve_outcomes(self) -> None:
        while not self._outcomes.empty():
            self._outcomes.get().resolve_futures()
