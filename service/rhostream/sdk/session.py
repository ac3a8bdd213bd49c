"""The base class of the asyncio and blocking agents. Its methods that wait yield futures."""

import hashlib
import math
import secrets
import threading
import time
from bisect import bisect
from collections.abc import Callable, Mapping
from copy import replace
from functools import partial
from random import Random
from typing import Any, Literal, Unpack

from rhostream import limits
from rhostream.core.decisions import RawOutcome, RawRecord, RewardTimeoutConfig
from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import AuthOptions, BrokerConfig, find_broker
from rhostream.protocol import topics
from rhostream.protocol.arrays import make_batch
from rhostream.protocol.policies import PolicyReplica
from rhostream.protocol.transition_builder import TransitionBuilder
from rhostream.protocol.transitions import OPTIONAL_KEYS, make_transition, read_run, validate_keys
from rhostream.sdk.acting import ActingAgent, copy_value
from rhostream.sdk.download import PolicySubscription
from rhostream.sdk.flow_control import FlowControl, Waits
from rhostream.sdk.forking import Lifecycle, register_agent
from rhostream.sdk.options import ConnectionOptions
from rhostream.sdk.outbox_writer import OutboxWriter, TransitionFactory
from rhostream.sdk.sender import Sender
from rhostream.sdk.vectors import SegmentBuffer, get_copy_source
from rhostream.spaces.conversion import SpacesConverter
from rhostream.spaces.spaces import Spaces
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.safety.action_selection import ActionRecord, Lease, Mode
from rhostream_agents.transitions import BY_BASELINE, BY_LEARNER, State, Transition

MAX_CHUNK_ROWS = 18_000  # for a tabular agent, they fill two packets
ABORT_FLUSH_SECONDS = 2  # the timeout of the final flush after Ctrl-C or `NotStored`


class Unavailable(RhostreamError):
    """The broker or the service did not respond in time."""


class NotStored(RhostreamError):
    """The service has not confirmed `count` transitions.

    If `observe_many` raises it, `count` includes the first `taken` transitions of that call.
    """

    taken = 0

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


class Session(ActingAgent):
    """A connection to one agent of a service. docs/sdk.md describes the arguments."""

    def __init__(
        self,
        agent: str,
        broker: str | BrokerConfig | None = None,
        source: str | None = None,
        *,
        prefix: str | None = None,
        wait: bool = True,
        timeout: float | None = 30.0,
        buffer: int = 100_000,
        when_full: Literal["wait", "drop"] = "wait",
        reward_timeout: float | None = None,
        default_reward: float | None = None,
        clock: Callable[[], float] | None = None,
        seed: int | None = None,
        run: str | None = None,
        **auth: Unpack[AuthOptions],
    ) -> None:
        if when_full not in ("wait", "drop"):
            raise ValueError(f"when_full must be 'wait' or 'drop', not {when_full!r}")
        if buffer < 1:
            raise ValueError(f"buffer must be at least 1, not {buffer!r}")
        self.name = topics.validate_agent_name(agent)
        run = run and read_run(run)
        self._options = ConnectionOptions(
            source=None if source is None else topics.validate_source_name(source),
            broker=broker if isinstance(broker, BrokerConfig) else find_broker(broker, **auth),
            topics=topics.Topics(topics.resolve_prefix(prefix), agent),
            run=run,
            waits_for_policy=wait,
            timeout_seconds=math.inf if timeout is None else timeout,
            buffer_size=buffer,
            drops_when_full=when_full == "drop",
            reward_timeouts=RewardTimeoutConfig(reward_timeout, default_reward, clock, buffer),
            is_seeded=seed is not None,
        )
        self._rng: Random = Random(seed)
        self._random = self._rng.random
        self._start_run(replica=None, is_inherited=False)
        register_agent(self)

    def _start_run(self, replica: PolicyReplica | None, is_inherited: bool) -> None:
        options = self._options
        run = options.run or secrets.token_hex(8)
        # Runs are deduplicated per source, so a repeated run must have the same source.
        self.source = options.source or f"sdk-{hashlib.sha256(run.encode()).hexdigest()[:12]}"
        self._policy = PolicySubscription(
            options.topics.get_topic("policy"), replica, self._on_new_spaces
        )
        sender = self._sender = Sender(options, self.source, run, self._policy, self._on_tick)
        self._writer = OutboxWriter(sender, options)
        self._lifecycle = Lifecycle(sender, self._close_blocking, is_inherited)
        self._flow = FlowControl(
            options, sender, self._writer, self._lifecycle, self._needs_new_lease
        )
        self._segments = SegmentBuffer()
        self._lease = sender.service.lease  # the lease that `_unaccounted_count` refers to
        self._start_acting(sender.lock, options.reward_timeouts, self._rng)

    def _reset_after_fork(self) -> object:
        """Start a new run in the child process. Pending transitions remain the parent's."""
        parent_sender = self._sender
        has_acted = self._flow.has_acted
        is_open = self._lifecycle.is_open
        if is_open or not self._options.is_seeded:
            self._rng.seed()  # or all children would explore identically
        if is_open:
            self._options = replace(self._options, run=None)
            self._decisions.close_after_fork(threading.RLock())
        self._start_run(self._policy.replica, is_inherited=is_open)
        self._flow.has_acted = has_acted
        return parent_sender

    @property
    def spaces(self) -> Spaces:
        return self._get_replica().spaces

    @property
    def unconfirmed(self) -> int:
        """The number of observed transitions that are not yet known to be stored."""
        with self._lock:
            return len(self._writer) + self._decisions.blocked_count + len(self._segments)

    @property
    def dropped(self) -> int:
        return self._writer.dropped_count

    @property
    def stored_before(self) -> int:
        """The number of transitions of `run` that the service had stored before this connection."""
        return self._sender.service.initial_seq or 0

    def act(self, state: Any, allowed: Any = None, baseline: Any = None) -> Any:
        """Return the action to take in `state`, from the latest policy. It never waits."""
        self._flow.has_acted = True
        if baseline is None and not (self._has_baseline or self._lifecycle.needs_reconnect):
            # In this order, a record for the previous spaces never enters the new queue.
            records = self._pending.unindexed
            cache = self._policy.distributions
            entry = cache.by_index.get(state) if allowed is None and type(state) is int else None
            if entry := entry or cache.get_distribution(state, allowed):
                thresholds, items = entry
                action, record = items[bisect(thresholds, self._random())]
                records.append(record)
                return action
        if self._lifecycle.needs_reconnect:
            self._lifecycle.reopen_connection()
        return self._act_for_source(state, allowed, baseline, "")

    def _select_action(
        self, state: Any, allowed: Any, baseline: Any, source: str
    ) -> tuple[Any, ActionRecord | None]:
        if self._lifecycle.needs_reconnect:
            self._lifecycle.reopen_connection()
        self._policy.needs_updates = True
        if self._policy.replica is None and baseline is not None:
            self._has_baseline = True
            return baseline, None
        # The service sees all vector copies as one source, so they share assignment periods.
        return super()._select_action(state, allowed, baseline, "")

    def _act_for_copy(self, index: int, state: Any, allowed: Any, baseline: Any) -> Any:
        is_unguarded = baseline is None and not self._has_baseline
        if is_unguarded and self._policy.distributions.get_distribution(state, allowed):
            return self.act(state, allowed)
        self._flow.has_acted = True
        if self._lifecycle.needs_reconnect:
            self._lifecycle.reopen_connection()
        return super()._act_for_copy(index, state, allowed, baseline)

    @property
    def _unobserved_count(self) -> int:
        return super()._unobserved_count + self._segments.learner_count

    @property
    def _configured_mode(self) -> Mode | None:
        return self._get_replica().mode

    @property
    def _is_handed_back(self) -> bool:
        return self._get_replica().is_handed_back

    def _get_remaining_lease(self) -> Lease:
        lease = self._sender.service.lease
        if lease is not self._lease:
            self._lease = lease
            self._unaccounted_count = self._unobserved_count + self._sender.outbox.learner_count
        steps = lease.steps - self._unaccounted_count if time.monotonic() < lease.expiry_time else 0
        return Lease(steps, lease.share)

    def _needs_new_lease(self) -> bool:
        """Return whether the lease is exhausted, and unobserved steps would not use up the next."""
        lease = self._lease
        if (
            lease is not self._sender.service.lease
            or not 0 < lease.steps <= self._unaccounted_count
        ):
            return False
        unobserved_count = self._unobserved_count
        return unobserved_count <= lease.steps and unobserved_count < self._unaccounted_count

    def _get_distribution(self, state: State) -> Distribution:
        return self._get_replica().get_distribution(state)

    def _report_step(self, build: TransitionFactory) -> None:
        self._writer.add_or_drop(build)

    def _get_reward_range(self) -> tuple[float, float]:
        return (
            self.spaces.reward_range
            if self._policy.replica
            else (-limits.MAX_ABS_REWARD, limits.MAX_ABS_REWARD)
        )

    def _get_replica(self) -> PolicyReplica:
        replica = self._policy.replica
        if replica is None:
            self._lifecycle.ensure_open()
            reason = self._sender.describe_stall()
            raise Unavailable(f"agent {self.name!r} has no policy yet: {reason}")
        return replica

    def _on_tick(self) -> None:
        self._writer.add_deferred()
        self._decisions.release_decisions()

    def _on_new_spaces(self, previous_spaces: Spaces) -> None:
        """Close the batch in `previous_spaces`, and convert the pending action records."""
        outbox = self._sender.outbox
        outbox.close_batch(previous_spaces)
        converter = SpacesConverter(previous_spaces, self.spaces)
        for record, source in self._pending.take_all():
            if converted_record := converter.convert_action_record(record):
                self._pending.add_record(converted_record, source)
            else:
                outbox.forfeited_count += record.flags == BY_LEARNER

    def _observe_transition(
        self, state: Any, action: Any, reward: Any, next_state: Any, optional: Mapping[str, Any]
    ) -> None:
        validate_keys(optional, OPTIONAL_KEYS)
        if self._policy.replica is None:  # encoding is deferred, and the caller may mutate these
            state, action, reward, next_state, optional = copy_value(
                [state, action, reward, next_state, optional]
            )
            if self._has_baseline:
                record = RawRecord(state, action, 1.0, BY_BASELINE)
                outcome = RawOutcome(reward, next_state, dict(optional), 0)
                self._writer.add_transition(partial(self._build_decided, record, outcome))
                return
        factory = partial(self._build_observed, state, action, reward, next_state, optional)
        self._writer.add_transition(factory)

    def _observe_batch(
        self, states: Any, actions: Any, rewards: Any, next_states: Any, optional: Mapping[str, Any]
    ) -> Waits:
        yield from self._wait_for_policy()
        spaces = self.spaces
        batch = make_batch(spaces, states, actions, rewards, next_states, optional)
        chunk_size = min(self._options.buffer_size, MAX_CHUNK_ROWS)
        for start in range(0, len(batch), chunk_size):
            chunk = batch[start : start + chunk_size]
            try:
                yield from self._wait_for_capacity(len(chunk))
            except RhostreamError as error:
                error.add_note(f"The first {start:,} transitions of this call were taken.")
                if isinstance(error, NotStored):
                    error.taken = start
                raise
            with self._lock:
                self._attribute_batch(chunk)
            self._writer.add_batch(chunk, spaces)

    def _observe_vector(self, columns: tuple[Any, ...], info: Any, autoreset: bool) -> Waits:
        yield from self._wait_for_policy()
        if self._flow.must_wait():
            yield from self._wait_for_capacity(1)
        with self._lock:
            for step in self._read_vector_steps(columns, info, autoreset):
                # Match now: the action record could expire while the step is in `_segments`.
                row = self._build_observed(
                    *step.transition, step.optional, get_copy_source(step.copy_index)
                )
                self._segments.learner_count += bool(row.flags & BY_LEARNER)
                arguments = copy_value([*step.transition, step.optional])
                rebuild_step = partial(self._rebuild_step, arguments, row)
                for factory in self._segments.add_step(step, rebuild_step):
                    self._writer.add_transition(factory)

    def _rebuild_step(self, arguments: list[Any], original: Transition) -> Transition:
        """Encode a vector step again when it is sent, since the spaces may have changed."""
        self._segments.learner_count -= bool(original.flags & BY_LEARNER)
        transition = make_transition(self.spaces, *arguments)
        TransitionBuilder(self.spaces).build_transition(transition)
        transition.flags |= original.flags
        transition.probability = original.probability
        return transition

    def _send_segments(self) -> None:
        with self._lock:
            for factory in self._segments.take_all():
                self._writer.add_transition(factory)

    def _wait_for_policy(self) -> Waits:
        self._lifecycle.ensure_open()
        yield from self._flow.wait_for_policy()
        self._get_replica()  # raises `Unavailable` after a timeout

    def _wait_for_capacity(self, row_count: int) -> Waits:
        self._lifecycle.ensure_open()
        yield from self._flow.wait_for_capacity(row_count)
        if not self._flow.has_capacity(row_count):
            raise self._build_not_stored(f"the buffer is full, and {self._sender.describe_stall()}")

    def _build_not_stored(self, reason: object) -> NotStored:
        row_count = len(self._writer)
        return NotStored(
            f"{row_count:,} transitions are not known to be stored: {reason}", row_count
        )

    def _flush_buffers(self, timeout_seconds: float) -> Waits:
        self._lifecycle.ensure_open()
        self._decisions.release_decisions(is_flush=True)
        self._send_segments()
        self._writer.send_all()
        failure = yield from self._flow.wait_until_confirmed(timeout_seconds)
        if self._writer:
            raise self._build_not_stored(failure or self._sender.describe_stall())
        if failure:
            raise failure

    def _open_session(self) -> Waits:
        self._lifecycle.open_connection()
        if self._options.waits_for_policy:
            yield from self._wait_for_policy()
            yield from self._flow.wait_for_latest_policy()

    def _close_session(self, error: BaseException | None) -> Waits:
        """Report all pending actions and flush. `error` is the exception that ends the block."""
        if self._lifecycle.needs_reconnect:
            return
        timeout_seconds = self._options.timeout_seconds
        if isinstance(error, NotStored) or not isinstance(error, Exception | None):
            timeout_seconds = min(ABORT_FLUSH_SECONDS, timeout_seconds)
        with self._lock:
            self._decisions.close()
            self._send_segments()
            for record, _ in self._pending.take_all():
                if record.flags == BY_LEARNER:
                    self._report_unrewarded(record)
        try:
            yield from self._flush_buffers(timeout_seconds)
        except RhostreamError as failure:
            if error is None:
                raise
            error.add_note(str(failure))

    def _close_blocking(self, error: BaseException | None = None) -> None:
        """Close and disconnect. It also runs at exit, if the process never leaves the block."""
        try:
            block_on(self._close_session(error))
        finally:
            self._lifecycle.close_connection()


def block_on(waits: Waits) -> None:
    for future in waits:
        future.result()
