"""Counts of refused messages and lost transitions, and whether the losses are ongoing."""

from collections import Counter
from dataclasses import dataclass

from rhostream import limits
from rhostream.errors import Refusal, RefusalReason
from rhostream_agents.schemas import Schema

MAX_RECORDS = 20
MAX_RECORDS_PER_CATEGORY = 3
RECENT_SECONDS = 600
LOOKBACK_TRANSITIONS = 100  # a window starts before its first loss, to avoid a ratio of 1/1
RECOVERED_LOSS_RATIO = 0.05  # a window with a higher ratio stays active without recent losses


class LossWindow(Schema, array_like=True):
    """A period with losses. In its methods, `transition_count` is the agent's current total."""

    loss_count: int = 0
    start_transition_count: int = 0  # the agent's transition count at the start
    last_time: float = 0.0

    def add_losses(self, count: int, time: float, transition_count: int) -> None:
        """Record `count` losses at `time`. A negative `count` retracts losses that arrived late."""
        if count > 0:
            if not self.is_active(time, transition_count):
                self.loss_count = 0
                self.start_transition_count = max(transition_count - LOOKBACK_TRANSITIONS, 0)
            self.last_time = time
        self.loss_count = min(max(self.loss_count + count, 0), limits.MAX_COUNT)

    def get_total_count(self, transition_count: int) -> int:
        """Return the number of transitions in the window, both lost and received."""
        return self.loss_count + transition_count - self.start_transition_count

    def is_active(self, now: float, transition_count: int) -> bool:
        """Return whether the last loss is recent, or the loss ratio is still high."""
        is_recent = now - self.last_time < RECENT_SECONDS
        threshold = (
            0 if is_recent else RECOVERED_LOSS_RATIO * self.get_total_count(transition_count)
        )
        return self.loss_count > threshold


@dataclass(frozen=True)
class RefusalRecord:
    """Identical refusals of one source. The field names are JSON keys of the status."""

    time: float  # the time of the latest occurrence
    source: str
    reason: str
    message: str
    count: int

    @property
    def category(self) -> tuple[str, str]:
        """The reason and the key that starts the message; each unknown agent is a category."""
        is_unknown_agent = self.reason == RefusalReason.UNKNOWN_AGENT
        return self.reason, self.message if is_unknown_agent else self.message.partition(":")[0]


class RefusalStatistics:
    """The refusals since the process started."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.loss_window = LossWindow()
        self.recent_records: list[RefusalRecord] = []  # newest first

    def record_refusal(
        self, refusal: Refusal, source: str, time: float, transition_count: int
    ) -> dict[str, str]:
        """Record `refusal`, and return the reply for `source`."""
        reason = str(refusal.reason)
        source = source[: limits.MAX_NAME_LENGTH]
        self.counts[reason] += 1
        self.loss_window.add_losses(1, time, transition_count)
        identical = [
            r for r in self.recent_records if (r.source, r.message) == (source, refusal.message)
        ]
        occurrence_count = 1 + sum(r.count for r in identical)
        record = RefusalRecord(time, source, reason, refusal.message, occurrence_count)
        similar = [
            r for r in self.recent_records if r.reason == reason and r.category == record.category
        ]
        evicted = identical or similar[MAX_RECORDS_PER_CATEGORY - 1 :]
        retained = [r for r in self.recent_records if r not in evicted]
        self.recent_records = [record, *retained][:MAX_RECORDS]
        return {"reason": reason, "message": refusal.message}
