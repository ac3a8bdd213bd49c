"""Logging of rejected messages, rate-limited so that a flood cannot fill a disk."""

import logging

from rhostream.core.refusals import RefusalStatistics

logger = logging.getLogger(__name__)

MIN_INTERVAL_SECONDS = 10


class RejectionLogger:
    def __init__(self, subject: str, rejections: RefusalStatistics) -> None:
        self._subject = subject
        self._rejections = rejections
        self._logged_count = 0
        self._next_log_time = 0.0

    def log_new_rejections(self, now: float) -> None:
        new_count = self._rejections.counts.total() - self._logged_count
        if new_count and now >= self._next_log_time:
            latest = self._rejections.recent_records[0]
            suffix = f" (and {new_count - 1:,} more since the last line)" if new_count > 1 else ""
            logger.warning(
                "%s: refused a message from %r: %s%s",
                self._subject,
                latest.source,
                latest.message,
                suffix,
            )
            self._logged_count += new_count
            self._next_log_time = now + MIN_INTERVAL_SECONDS
