"""What an in-process agent saves besides what it has learned, to resume with the same actions."""

from rhostream.core.pending_actions import StoredPendingActions
from rhostream.sdk.local_policy import PolicySync
from rhostream_agents.plan_manager import StoredPlanning
from rhostream_agents.policies.serialization import EncodedPolicy
from rhostream_agents.safety.action_selection import AssignerState, Lease
from rhostream_agents.schemas import Schema


class LocalState(Schema):
    planning: StoredPlanning
    sync: PolicySync
    pinned_policy: EncodedPolicy | None
    rng: tuple[int, tuple[int, ...], float | None] | None  # None without a seed
    assigners: dict[str, AssignerState]
    lease: Lease
    lease_lifetime: int
    unaccounted_count: int
    pending: StoredPendingActions
    resetting_copies: set[int]
