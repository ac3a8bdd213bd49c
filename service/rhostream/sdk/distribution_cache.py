"""A cache of what `select_action` may return in each state, for an `act` without a baseline."""

from collections.abc import Hashable
from itertools import accumulate
from typing import Any

from rhostream.protocol.policies import PolicyReplica
from rhostream_agents.policy import Policy
from rhostream_agents.safety.action_selection import ActionRecord, Mode
from rhostream_agents.transitions import AllowedActions, State

MAX_CACHED_ACTIONS = 2**16

# Cumulative probabilities, and each action's label and record. `act` unpacks a plain tuple faster.
type CachedDistribution = tuple[list[float], list[tuple[Any, ActionRecord]]]


def _is_cacheable(replica: PolicyReplica) -> bool:
    """Return whether `select_action` only samples a distribution that is fixed per table row."""
    if replica.mode in (Mode.GUARDED, Mode.SHADOW) or replica.spaces.rules.has_state_constraints:
        return False
    is_table = isinstance(replica.policy, Policy) and not replica.problem.is_tiled
    return is_table or replica.spaces.is_discrete


class DistributionCache:
    """The action distributions of one policy version, by state and allowed actions."""

    def __init__(self, replica: PolicyReplica | None) -> None:
        self._replica = replica if replica and _is_cacheable(replica) else None
        self.by_index: dict[int, CachedDistribution] = {}  # by int state, with all actions allowed
        self._entries: dict[Hashable, CachedDistribution] = {}
        self._action_count = 0

    def get_distribution(self, state: Any, allowed: Any) -> CachedDistribution | None:
        if (replica := self._replica) is None:
            return None
        spaces = replica.spaces
        actions = None if allowed is None else spaces.encode_allowed(allowed)
        if type(state) is int and (entry := self._entries.get((state, actions))):
            return entry
        raw_state = spaces.encode_state(state)
        cell = (
            raw_state if spaces.is_discrete else tuple(replica.problem.features.active(raw_state))
        )
        key = cell, actions
        entry = self._entries.get(key) or self._add_entry(replica, key, raw_state, actions)
        if not spaces.is_discrete:  # the cached records hold another reading from the same bin
            thresholds, items = entry
            return thresholds, [
                (label, ActionRecord(raw_state, record.action, record.probability, 0))
                for label, record in items
            ]
        if type(state) is int:
            self._entries[state, actions] = entry
            if actions is None:
                self.by_index[state] = entry
        return entry

    def _add_entry(
        self, replica: PolicyReplica, key: Hashable, state: State, allowed: AllowedActions
    ) -> CachedDistribution:
        probabilities = replica.get_distribution(state).get_probabilities(allowed)
        records = [ActionRecord(state, action, p, 0) for action, p in probabilities.items() if p]
        self._action_count += len(allowed or records) + len(records)
        if self._action_count > MAX_CACHED_ACTIONS:
            self.by_index = {}
            self._entries = {}
            self._action_count = 0
        thresholds = list(accumulate(record.probability for record in records))[:-1]
        items = [(replica.spaces.actions.get_label(record.action), record) for record in records]
        self._entries[key] = thresholds, items
        return thresholds, items
