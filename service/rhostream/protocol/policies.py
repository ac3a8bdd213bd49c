"""Policies on the wire: complete, or only what changed since the receiver's version."""

import secrets
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rhostream.spaces.spaces import Spaces
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policies.linear import AnyPolicy, LinearPolicy
from rhostream_agents.policies.serialization import (
    FORMAT,
    EncodedPolicy,
    decode_policy,
    encode_policy,
)
from rhostream_agents.policy import Policy
from rhostream_agents.problem import Problem, Ranges
from rhostream_agents.safety.action_selection import Mode
from rhostream_agents.transitions import State

EPOCH_SHIFT = 32  # `version >> EPOCH_SHIFT` identifies one start of the service


class PolicyMessage(EncodedPolicy, kw_only=True):
    version: int
    transitions: int
    mode: Mode | None
    since: int | None = None  # in a delta: the version to which it applies
    spaces: dict[str, Any] | None = None  # a delta omits `spaces`, `fingerprint` and `ranges`
    fingerprint: int | None = None
    ranges: Ranges | None = None
    overdue: bool = False
    handed_back: bool = False

    def to_dict(self) -> dict[str, Any]:
        message: dict[str, Any] = msgspec.to_builtins(self, builtin_types=[bytes])
        return message


class PolicyFeed:
    """The service's policy, with the version in which each row last changed."""

    def __init__(self, spaces: Spaces, policy: AnyPolicy, ranges: Ranges) -> None:
        self._spaces = spaces
        self.version = secrets.randbits(28) << EPOCH_SHIFT
        self._policy = policy
        self._ranges = ranges
        self._reset_deltas()

    def _reset_deltas(self) -> None:
        """Make the current version the oldest to which a delta can apply."""
        self._base_version = self.version
        row_count = len(self._policy.table) if isinstance(self._policy, Policy) else 0
        self._row_versions = np.full(row_count, self.version)

    def update_policy(self, policy: AnyPolicy, ranges: Ranges) -> None:
        previous = self._policy
        has_same_ranges = ranges == self._ranges
        self.version += 1
        self._policy = policy
        self._ranges = ranges
        match previous, policy:
            case Policy(old), Policy(new) if has_same_ranges and old.shape == new.shape:
                cells = np.flatnonzero(old.view(np.int64) != new.view(np.int64))  # NaN-safe
                self._row_versions[cells // new.shape[1]] = self.version
            # The action values of one plan share their basis.
            case LinearPolicy(before), LinearPolicy(after) if (
                has_same_ranges and before.basis is after.basis and before.regret == after.regret
            ):
                pass
            case _:
                self._reset_deltas()

    def build_message(
        self, mode: Mode | None, transition_count: int, since: int | None = None
    ) -> PolicyMessage:
        """Return a delta for a receiver with the version `since`, or else the complete policy."""
        if since is not None and self._base_version <= since <= self.version:
            encoded = encode_policy(self._policy, np.flatnonzero(self._row_versions > since))
            header: dict[str, Any] = {"since": since}
        else:
            encoded = encode_policy(self._policy)
            header = {
                "spaces": self._spaces.to_settings(),
                "fingerprint": self._spaces.fingerprint,
                "ranges": self._ranges or None,
            }
        return PolicyMessage(
            **msgspec.structs.asdict(encoded),
            **header,
            version=self.version,
            transitions=transition_count,
            mode=mode,
        )


class PolicyReplica(NamedTuple):
    """A source's immutable copy of the policy, which threads can read during an update."""

    spaces: Spaces
    problem: Problem
    policy: AnyPolicy
    version: int
    transition_count: int
    mode: Mode | None
    is_overdue: bool  # the policy's plan lags far behind the transitions
    is_handed_back: bool

    def get_distribution(self, state: State) -> Distribution:
        return self.policy.get_distribution(self.problem, state)


def build_notice(version: int) -> dict[str, Any]:
    """Return the message that announces a policy too large for one message."""
    return {"format": FORMAT, "version": version, "in_parts": True}


def is_notice(message: dict[str, Any]) -> bool:
    return "in_parts" in message


def is_newer(version: int, replica: PolicyReplica | None) -> bool:
    if replica is None or version >> EPOCH_SHIFT != replica.version >> EPOCH_SHIFT:
        return True
    return version > replica.version


def apply_message(replica: PolicyReplica | None, data: dict[str, Any]) -> PolicyReplica | None:
    """Return `replica` updated by the message `data`, unless that is stale or out of order."""
    if data["format"] != FORMAT:
        raise ValueError(f"policy format {data['format']} is unknown; upgrade rhostream")
    message = msgspec.convert(data, PolicyMessage)
    if message.since is not None:
        if replica is None or not message.since <= replica.version < message.version:
            return replica
        spaces = replica.spaces
        problem = replica.problem
    elif is_newer(message.version, replica):
        spaces = Spaces(data["spaces"])
        if replica is not None and replica.spaces.to_settings() == spaces.to_settings():
            spaces = replica.spaces
        problem = spaces.problem.replace_ranges(message.ranges or {})
    else:
        return replica
    return PolicyReplica(
        spaces=spaces,
        problem=problem,
        policy=decode_policy(
            message, problem.features.row_count, replica.policy if replica else None
        ),
        version=message.version,
        transition_count=message.transitions,
        mode=message.mode,
        is_overdue=message.overdue,
        is_handed_back=message.handed_back,
    )
