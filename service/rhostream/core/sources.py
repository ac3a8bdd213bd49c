"""An agent's per-source state, and the indices of its streams."""

from collections import OrderedDict

import msgspec

from rhostream.core.devices import DeviceState
from rhostream_agents.schemas import Schema

# A source is active for max(MIN_ACTIVE_SECONDS, `ACTIVE_GAP_FACTOR` * `typical_gap`) seconds.
MIN_ACTIVE_SECONDS = 300
ACTIVE_GAP_FACTOR = 2.5
GAP_DECAY_FACTOR = 0.8
MIN_EVICTION_IDLE_SECONDS = 24 * 3600


def update_gaps(typical: float, longest: float, latest: float) -> tuple[float, float]:
    """Return the `typical` and `longest` recent gap between arrivals, updated with `latest`.

    A gap becomes typical only once it recurs, so that one outage does not mask the next.
    """
    latest = min(latest, MIN_EVICTION_IDLE_SECONDS)
    typical = max(min(latest, longest), GAP_DECAY_FACTOR * typical)
    return typical, max(latest, GAP_DECAY_FACTOR * longest)


class Source(Schema, array_like=True):
    transition_count: int
    last_seen_time: float
    device: DeviceState | None
    is_guarded: bool  # whether it has provided a baseline
    typical_gap: float  # the typical recent interval between its messages, in seconds
    longest_gap: float = 0.0


class SourceRegistry(OrderedDict[str, Source]):
    """Sources by name, least recently active first."""

    def record_activity(self, name: str, time: float) -> Source:
        """Record a message from `name` at `time`, and return its source, created if new."""
        source = self.get(name)
        if source is None:
            source = self[name] = Source(0, time, device=None, is_guarded=False, typical_gap=0.0)
        self.move_to_end(name)
        if time > source.last_seen_time:
            gaps = update_gaps(source.typical_gap, source.longest_gap, time - source.last_seen_time)
            source.typical_gap, source.longest_gap = gaps
        source.last_seen_time = time
        return source

    def find_evictable(self, now: float) -> str | None:
        """Return the least recently active name if it is idle enough to evict, or else None."""
        name, source = next(iter(self.items()))
        return name if now - source.last_seen_time > MIN_EVICTION_IDLE_SECONDS else None

    def get_active(self, now: float) -> list[Source]:
        return [
            source
            for source in self.values()
            if now - source.last_seen_time
            < max(MIN_ACTIVE_SECONDS, ACTIVE_GAP_FACTOR * source.typical_gap)
        ]


class StreamRegistry(Schema):
    """Dense indices for stream names. The index of an ended stream is reused."""

    indices: dict[str, int] = msgspec.field(name="numbers")
    free_indices: list[int] = msgspec.field(name="free")

    def add_stream(self, name: str) -> int:
        """Assign an index to `name`, and return it."""
        index = self.free_indices.pop() if self.free_indices else len(self.indices)
        self.indices[name] = index
        return index

    def remove_streams(self, names: list[str]) -> list[int]:
        """Release the indices of those `names` that have one, and return them."""
        indices = [self.indices.pop(name) for name in names if name in self.indices]
        self.free_indices += indices
        return indices
