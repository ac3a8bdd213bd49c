"""Decisions with delayed rewards.

Decisions become transitions in creation order. A decision whose reward is slow is detached from the
queue, so that it blocks no others, and is learned separately when its reward arrives.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

from rhostream import limits
from rhostream.spaces.spaces import validate_reward
from rhostream_agents.transitions import BY_LEARNER, LATE


class AdaptiveTimeout(NamedTuple):
    """A timeout of max(`min_seconds`, `factor` * max(mean reward delay, step duration))."""

    min_seconds: float
    factor: float


DETACH_TIMEOUT = AdaptiveTimeout(1, 3)
OVERDUE_TIMEOUT = AdaptiveTimeout(60, 10)
DELAY_WINDOW_REWARD_COUNT = 20


class RewardTimeoutConfig(NamedTuple):
    """The caller's arguments for `decide`, and the maximum number of pending decisions."""

    timeout: float | None
    default_reward: float | None
    clock: Callable[[], float] | None
    capacity: int

    @property
    def deadline(self) -> float | None:
        """Seconds after which a reward is refused; None if there is no limit."""
        if self.timeout is None and self.default_reward is not None:
            return OVERDUE_TIMEOUT.min_seconds
        return self.timeout


class RawRecord(NamedTuple):
    """A selected action in the caller's representation, since the spaces may not be known yet."""

    state: Any
    action: Any
    probability: float
    flags: int


class RawOutcome(NamedTuple):
    reward: float
    next_state: Any
    optional: dict[str, Any]  # the optional arguments of `observe`
    flags: int


class DecisionStatus(Enum):
    WAITING = auto()
    REWARDED = auto()
    OVERDUE = auto()  # reported as unrewarded, though the reward may still arrive
    LOST = auto()


@dataclass(eq=False)
class Decision:
    """An action to take, and the probability with which it was selected."""

    action: Any
    probability: float
    _queue: DecisionQueue = field(repr=False)
    _record: RawRecord = field(repr=False)
    _time: float = field(repr=False)  # read from `config.clock`, if that is set
    _status: DecisionStatus = field(default=DecisionStatus.WAITING, repr=False)
    _reward: float = field(default=0.0, repr=False)
    _duration: float = field(default=0.0, repr=False)  # the time until the next decision
    _next_state: Any = field(default=None, repr=False)
    _optional: dict[str, Any] = field(default_factory=dict, repr=False)

    def reward(self, value: Any) -> bool:
        """Report the reward, from any thread. Return False if already rewarded or timed out."""
        return self._queue.add_reward(self, value)


@dataclass
class DecisionQueue:
    """Decisions that await a reward, or a next state, which the following decision provides.

    `on_outcome` receives each completed decision's record and outcome, or None if unrewarded.
    """

    lock: AbstractContextManager[Any]
    on_outcome: Callable[[RawRecord, RawOutcome | None], None]
    get_reward_range: Callable[[], tuple[float, float]]
    config: RewardTimeoutConfig
    timeout_count: int = 0
    learner_count: int = 0  # the queued and detached decisions that are flagged BY_LEARNER
    _queued: deque[Decision] = field(default_factory=deque)
    _detached: OrderedDict[Decision, None] = field(default_factory=OrderedDict)
    _last_allowed: Any = None
    _is_closed: bool = False
    _mean_delay: float = 0.0
    _reward_count: int = 0

    def add_decision(self, record: RawRecord, allowed: Any) -> Decision:
        with self.lock:
            decision = Decision(record.action, record.probability, self, record, self._get_time())
            self._last_allowed = allowed
            if self._queued:
                self._set_successor(self._queued[-1], decision)
            self._queued.append(decision)
            self.learner_count += record.flags == BY_LEARNER
            self.release_decisions()
        return decision

    def add_reward(self, decision: Decision, value: Any) -> bool:
        reward = validate_reward(value, *self.get_reward_range())
        with self.lock:
            now = self._get_time()
            self._apply_deadline(decision, now)
            is_late = decision._status is DecisionStatus.OVERDUE
            if self._is_closed or not (is_late or decision._status is DecisionStatus.WAITING):
                return False
            self._reward_count += 1
            weight = 1 / min(self._reward_count, DELAY_WINDOW_REWARD_COUNT)
            self._mean_delay += weight * (now - decision._time - self._mean_delay)
            decision._status = DecisionStatus.REWARDED
            decision._reward = reward
            if is_late:
                self.timeout_count -= 1
                self._emit_outcome(decision, LATE)
            elif decision in self._detached:
                del self._detached[decision]
                self._complete_decision(decision)
            self.release_decisions()
        return True

    @property
    def blocked_count(self) -> int:
        """The number of complete decisions that an earlier decision blocks."""
        with self.lock:
            predecessors = islice(reversed(self._queued), 1, None)
            return sum(decision._status is DecisionStatus.REWARDED for decision in predecessors)

    def release_decisions(self, is_flush: bool = False) -> None:
        """Complete or detach the due decisions. `is_flush` detaches regardless of the timeout."""
        with self.lock:
            now = self._get_time()
            capacity = self.config.capacity
            while self._detached:
                oldest = next(iter(self._detached))
                self._apply_deadline(oldest, now)
                if oldest._status is DecisionStatus.WAITING:
                    is_overdue = self._has_timed_out(oldest, now, OVERDUE_TIMEOUT)
                    can_wait = self.config.deadline is not None or not is_overdue
                    if can_wait and len(self._detached) <= capacity:
                        break
                    oldest._status = DecisionStatus.OVERDUE
                    self.timeout_count += 1
                del self._detached[oldest]
                self._complete_decision(oldest)
            while len(self._queued) > 1:
                oldest = self._queued[0]
                self._apply_deadline(oldest, now)
                # Limit the queue, so that releasing all of it fits into the sender's buffer.
                must_detach = is_flush or len(self._queued) > capacity / 2
                if oldest._status is not DecisionStatus.WAITING:
                    self._complete_decision(self._queued.popleft())
                elif must_detach or self._has_timed_out(oldest, now, DETACH_TIMEOUT):
                    oldest._optional["truncated"] = True  # the stream continues without this step
                    self._detached[self._queued.popleft()] = None
                else:
                    break

    def close(self) -> None:
        """Complete all pending decisions. The last has no successor, so it is truncated."""
        with self.lock:
            self._is_closed = True
            if self._queued:
                self._set_successor(self._queued[-1], None)
            for decision in (*self._queued, *self._detached):
                self._apply_deadline(decision, self._get_time())
                self._complete_decision(decision)
            self._queued.clear()
            self._detached.clear()

    def close_after_fork(self, lock: AbstractContextManager[Any]) -> None:
        """Close without emitting the parent's decisions. Replace the lock, which may be held."""
        self.lock = lock
        self._is_closed = True

    def _get_time(self) -> float:
        return (self.config.clock or time.monotonic)()

    def _has_timed_out(self, decision: Decision, now: float, timeout: AdaptiveTimeout) -> bool:
        time_scale = max(self._mean_delay, decision._duration)
        return now - decision._time > max(timeout.min_seconds, timeout.factor * time_scale)

    def _apply_deadline(self, decision: Decision, now: float) -> None:
        deadline = self.config.deadline
        if deadline is None or now - decision._time <= deadline:
            return
        if decision._status is DecisionStatus.OVERDUE:
            decision._status = DecisionStatus.LOST
        elif decision._status is DecisionStatus.WAITING:
            self.timeout_count += 1
            default_reward = self.config.default_reward
            low, high = self.get_reward_range()
            has_default = default_reward is not None and low <= default_reward <= high
            decision._status = DecisionStatus.REWARDED if has_default else DecisionStatus.LOST
            decision._reward = default_reward or 0.0

    def _set_successor(self, decision: Decision, successor: Decision | None) -> None:
        decision._duration = (successor._time if successor else self._get_time()) - decision._time
        decision._next_state = (successor or decision)._record.state
        decision._optional = {"next_allowed": self._last_allowed, "truncated": successor is None}
        if self.config.clock:
            low, high = limits.DURATION_RANGE
            decision._optional["duration"] = min(max(decision._duration, low), high)

    def _complete_decision(self, decision: Decision) -> None:
        self.learner_count -= decision._record.flags == BY_LEARNER
        if decision._status is DecisionStatus.REWARDED:
            self._emit_outcome(decision, 0)
        else:
            self.on_outcome(decision._record, None)

    def _emit_outcome(self, decision: Decision, flags: int) -> None:
        outcome = RawOutcome(decision._reward, decision._next_state, decision._optional, flags)
        self.on_outcome(decision._record, outcome)
