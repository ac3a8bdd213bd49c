"""Backpressure and timeouts: when a call waits for the service, and for how long."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

from rhostream.errors import RhostreamError
from rhostream.sdk.forking import Lifecycle
from rhostream.sdk.options import ConnectionOptions
from rhostream.sdk.outbox_writer import OutboxWriter
from rhostream.sdk.sender import Sender
from rhostream.sdk.service_state import ACK_TIMEOUT_SECONDS

log = logging.getLogger("rhostream")

type Waits = Iterator[Future[None]]  # the asyncio API awaits each future; the other API blocks

# Bounds on the number of unconfirmed transitions of a source that acts.
MIN_POLICY_LAG = 25
MAX_POLICY_LAG = 1000
UNKNOWN_AGENT_SECONDS = 2


class FlowControl:
    def __init__(
        self,
        options: ConnectionOptions,
        sender: Sender,
        writer: OutboxWriter,
        lifecycle: Lifecycle,
        needs_new_lease: Callable[[], bool],
    ) -> None:
        self._options = options
        self._sender = sender
        self._service = sender.service
        self._policy = sender.policy
        self._writer = writer
        self._lifecycle = lifecycle
        self._needs_new_lease = needs_new_lease
        self.has_acted = False  # since the last check for backpressure

    def must_wait(self) -> bool:
        """Return False if `observe` can skip the slower `wait_for_capacity`."""
        row_count = len(self._writer)
        is_connected = self._lifecycle.is_open and not self._lifecycle.needs_reconnect
        if row_count >= self._options.buffer_size or self._service.failure or not is_connected:
            return True
        if self.has_acted:
            self._policy.needs_updates = True
            if row_count >= self._get_max_lag() and self._service.is_responsive:
                return True
            self.has_acted = False
        return False

    def has_capacity(self, row_count: int) -> bool:
        options = self._options
        return options.drops_when_full or len(self._writer) + row_count <= options.buffer_size

    def wait_for_capacity(self, row_count: int) -> Waits:
        """Wait while the buffer is full, or a source that acts is too far ahead of its policy."""
        service = self._service
        wait_until = self._sender.waiters.wait_until
        has_acted, self.has_acted = self.has_acted, False
        self._policy.needs_updates |= has_acted
        has_timed_out = self._start_timeout(self._options.timeout_seconds)
        has_ack_timed_out = self._start_timeout(ACK_TIMEOUT_SECONDS)

        def can_proceed() -> bool:
            is_ahead = len(self._writer) >= self._get_max_lag()
            is_throttled = is_ahead and has_acted and service.is_responsive and self._policy.replica
            return self.has_capacity(row_count) and not is_throttled

        def is_done() -> bool:
            return can_proceed() or has_timed_out()

        if not can_proceed():
            if not self._sender.outbox.is_window_full:
                self._writer.send_all()
            yield wait_until(
                lambda: is_done() or (not service.is_responsive and has_ack_timed_out())
            )
            if not (is_done() or service.failure):
                reason = self._sender.describe_stall()
                log.warning("the buffer is full, so observe waits: %s", reason)
                yield wait_until(is_done)
        self._sender.raise_failure()

    def wait_for_policy(self) -> Waits:
        has_timed_out = self._start_timeout(self._options.timeout_seconds)

        def is_done() -> bool:
            reply = self._service.unknown_agent
            is_unknown = reply is not None and time.monotonic() > reply.time + UNKNOWN_AGENT_SECONDS
            return self._policy.replica is not None or is_unknown or has_timed_out()

        if self._policy.replica is None:
            yield self._sender.waiters.wait_until(is_done)
        self._sender.raise_failure()

    def wait_for_latest_policy(self) -> Waits:
        """Wait for a responsive service's reply, because the retained policy may be old."""
        service = self._service
        has_timed_out = self._start_timeout(self._options.timeout_seconds)

        def is_done() -> bool:
            is_downloading = service.is_responsive and self._policy.download.is_stale
            return (service.has_attempted_contact and not is_downloading) or has_timed_out()

        yield self._sender.waiters.wait_until(is_done)
        self._sender.raise_failure()

    def wait_until_confirmed(
        self, timeout_seconds: float
    ) -> Generator[Future[None], None, RhostreamError | None]:
        """Wait until the buffer is empty, even after a refused batch. Return the first failure."""
        service = self._service
        has_timed_out = self._start_timeout(timeout_seconds)

        def is_done() -> bool:
            return not self._writer or has_timed_out()

        failure = None
        while not (is_done() or self._sender.thread.is_stopped):
            yield self._sender.waiters.wait_until(is_done)
            with self._sender.lock:
                failure, service.failure = failure or service.failure, None
        failure, service.failure = failure or service.failure, None
        return failure

    def poll_overdue_plan(self) -> Iterator[None]:
        """Request the policy and yield, until its plan is not overdue or the timeout expires."""
        service = self._service
        deadline = time.monotonic() + self._options.timeout_seconds
        while (replica := self._policy.replica) and replica.is_overdue:
            if not service.is_responsive or service.failure or time.monotonic() > deadline:
                return
            self._sender.schedule_policy_request()
            yield

    def _start_timeout(self, seconds: float) -> Callable[[], bool]:
        """Return a predicate that is True after `seconds` without progress."""
        start_time = time.monotonic()
        return lambda: time.monotonic() > max(start_time, self._service.progress_time) + seconds

    def _get_max_lag(self) -> int:
        """Return the limit on unconfirmed rows. It starts low, while the policy changes fast."""
        replica = self._policy.replica
        if replica is None:
            return MAX_POLICY_LAG
        if self._service.lease.steps and self._needs_new_lease():
            return 1
        return min(max(MIN_POLICY_LAG, replica.transition_count // 10), MAX_POLICY_LAG)
