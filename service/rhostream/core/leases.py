"""Allocation of the guard's step budget to sources, which act before they report."""

import math
from collections import defaultdict
from random import Random
from typing import NamedTuple

from rhostream.limits import LEASE_SECONDS
from rhostream_agents.safety.action_selection import ActionReason, ArmAssigner, Lease


class Allocation(NamedTuple):
    step_count: int = 0
    expiry_time: float = math.inf


class LeaseAllocator:
    """The steps leased to each holder, until its next report or the expiry of the lease."""

    def __init__(self) -> None:
        self._allocations: dict[str, Allocation] = {}
        self._allocated_count = 0
        # Only devices and ticks draw their turns here; the SDK has a local assigner.
        self._assigners: defaultdict[str, ArmAssigner] = defaultdict(ArmAssigner)

    def _count_available(self, holder: str, budget_steps: int) -> int:
        held_count = self._allocations.get(holder, Allocation()).step_count
        return max(0, budget_steps - self._allocated_count + held_count)

    def draw_turn(self, source: str, lease: Lease, rng: Random) -> ActionReason:
        """Return which policy acts for `source`, if the guard grants `lease` to all sources."""
        step_count = self._count_available(source, lease.steps)
        return self._assigners[source].draw_turn(Lease(step_count, lease.share), rng)

    def set_lease(self, holder: str, step_count: int, expiry_time: float = math.inf) -> None:
        self._allocated_count += step_count - self._allocations.pop(holder, Allocation()).step_count
        if step_count:
            self._allocations[holder] = Allocation(step_count, expiry_time)

    def remove_source(self, source: str) -> None:
        self.set_lease(source, 0)
        self._assigners.pop(source, None)

    def renew_lease(self, holder: str, budget_steps: int, stored_count: int, now: float) -> int:
        """Lease steps to `holder`, limited in proportion to `stored_count`. Return their number."""
        step_count = min((self._count_available(holder, budget_steps) + 1) // 2, 4 * stored_count)
        self.set_lease(holder, step_count, now + LEASE_SECONDS)
        return step_count

    def expire_leases(self, now: float) -> list[str]:
        """Release the expired leases, and return their holders."""
        holders = [name for name, lease in self._allocations.items() if lease.expiry_time < now]
        for holder in holders:
            self.set_lease(holder, 0)
        return holders
