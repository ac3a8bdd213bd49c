"""The stored record of a device's last step, and its timeouts."""

from rhostream.core.events import DeviceStepEvent, StepResponse
from rhostream_agents.safety.action_selection import ActionRecord
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import ACTOR, BY_LEARNER

MAX_CACHED_RESPONSES = 8
# Without `step_timeout`, the timeout is max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * the interval),
# or INITIAL_TIMEOUT_SECONDS while the device's step interval is unknown.
MIN_TIMEOUT_SECONDS = 600
TIMEOUT_FACTOR = 10
INITIAL_TIMEOUT_SECONDS = 25 * 3600
# `interval_seconds` retains its maximum up to MAX_RETAINED_INTERVAL_SECONDS, so that the timeout
# covers one slow action among fast actions, but not an overnight pause.
MAX_RETAINED_INTERVAL_SECONDS = 720


class DeviceState(Schema, array_like=True):
    last_step_time: float
    interval_seconds: float  # the estimated interval between steps; 0 if unknown
    action_record: ActionRecord | None  # None once an episode has ended
    is_expired: bool  # `action_record` has been reported as unrewarded
    cached_responses: tuple[StepResponse, ...]  # the latest responses to requests that had an id
    outage_seconds: float = 0.0  # the last interval, if it exceeded the default timeout

    @classmethod
    def from_event(
        cls, event: DeviceStepEvent, time: float, previous: DeviceState | None
    ) -> DeviceState:
        response = event.response
        record = None
        if event.state and response.action is not None and response.probability is not None:
            record = ActionRecord(
                event.state, response.action, response.probability, event.actor_flags
            )
        responses = () if previous is None else previous.cached_responses
        if response.id is not None:
            responses = (*responses[1 - MAX_CACHED_RESPONSES :], response)
        if previous is None:
            return cls(time, 0.0, record, False, responses)
        elapsed_seconds = time - previous.last_step_time
        is_outage = previous.interval_seconds and previous.has_timed_out(time, None)
        outage_seconds = elapsed_seconds if is_outage else 0.0
        # Ignore a single outage. After two in a row, use the shorter as the new interval.
        interval = min(outage_seconds, previous.outage_seconds) if is_outage else elapsed_seconds
        interval = max(interval, min(previous.interval_seconds, MAX_RETAINED_INTERVAL_SECONDS))
        return cls(time, interval, record, False, responses, outage_seconds)

    @property
    def pending_action(self) -> ActionRecord | None:
        return None if self.is_expired else self.action_record

    @property
    def has_lease(self) -> bool:
        return self.pending_action is not None and self.pending_action.flags & ACTOR == BY_LEARNER

    def has_timed_out(self, now: float, timeout: float | None) -> bool:
        """Return whether the last step is older than `timeout` seconds, or the default if None."""
        adaptive_timeout = max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * self.interval_seconds)
        default_timeout = adaptive_timeout if self.interval_seconds else INITIAL_TIMEOUT_SECONDS
        return now - self.last_step_time > (timeout or default_timeout)

    def is_overdue(self, now: float, timeout: float | None) -> bool:
        """Return whether the pending action counts as unrewarded."""
        if self.has_lease and not (self.interval_seconds or timeout):
            timeout = MIN_TIMEOUT_SECONDS  # release the lease before INITIAL_TIMEOUT_SECONDS
        return self.has_timed_out(now, timeout)

    def find_cached_response(
        self, request_id: str | int | None, checksum: int
    ) -> StepResponse | None:
        """Return the cached response to `request_id`, or None.

        All but the latest response must also match `checksum`, since a restarted device reuses ids.
        """
        for age, response in enumerate(reversed(self.cached_responses)):
            if response.id == request_id and (age == 0 or response.checksum == checksum):
                return response
        return None
