"""The encoding of a policy in messages and files. docs/protocol.md lists its keys."""

from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from rhostream_agents.features.basis_functions import (
    Basis,
    LinearActionValueFunction,
    MaskedActionValueFunction,
)
from rhostream_agents.policies.demotion import Demotion
from rhostream_agents.policies.linear import AnyPolicy, LinearPolicy
from rhostream_agents.policy import Policy
from rhostream_agents.transitions import Array

FORMAT = 1
FILL_SAMPLE_SIZE = 64  # rows sampled to find the most common row


class EncodedActionValues(msgspec.Struct, omit_defaults=True):
    basis: dict[str, Any]
    actions: int
    scores: bytes
    regret: float
    availability: bytes | None = None


class EncodedDemotion(msgspec.Struct):
    fill: bytes
    rows: bytes
    excess: bytes
    margin: float


class EncodedPolicy(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A complete policy, or a delta that lacks `fill`. A linear policy has a `surface`, no rows."""

    format: int
    epsilon: float | None
    temperature: float | None
    untried_first: bool
    rows: bytes
    scores: bytes
    fill: bytes | None = None  # the scores of each row that is not listed
    surface: EncodedActionValues | UnsetType | None = UNSET  # unset in a delta, if unchanged
    demotion: EncodedDemotion | None = None

    @property
    def array_bytes(self) -> int:
        parts = [self.rows, self.scores]
        if self.surface:
            parts += self.surface.scores, self.surface.availability or b""
        if self.demotion:
            parts += self.demotion.rows, self.demotion.excess
        return sum(map(len, parts))


def encode_policy(policy: AnyPolicy, changed_rows: Array | None = None) -> EncodedPolicy:
    """Encode all of `policy`, or a delta with only the `changed_rows` of a table.

    The delta of a linear policy omits its action values, which must be unchanged.
    """
    if isinstance(policy, LinearPolicy):
        action_count = policy.action_values.weights.shape[1]
        untried = Policy(np.full((1, action_count), np.nan), policy.epsilon)
        encoded = encode_policy(untried, changed_rows)
        if changed_rows is None:
            encoded.surface = _encode_action_values(policy.action_values)
        if demotion := policy.demotion:
            encoded.demotion = EncodedDemotion(*_encode_table(demotion.excess), demotion.margin)
        return encoded
    fill, rows, scores = _encode_table(policy.table, changed_rows)
    is_complete = changed_rows is None
    return EncodedPolicy(
        format=FORMAT,
        epsilon=policy.epsilon,
        temperature=policy.temperature,
        untried_first=policy.untried_first,
        rows=rows,
        scores=scores,
        fill=fill if is_complete else None,
        surface=None if is_complete else UNSET,
    )


def decode_policy(
    encoded: EncodedPolicy, row_count: int, previous: AnyPolicy | None = None
) -> AnyPolicy:
    """Decode a policy for features with `row_count` rows. A delta applies to `previous`."""
    if encoded.surface:
        action_values = _decode_action_values(encoded.surface)
    elif encoded.fill is None and isinstance(previous, LinearPolicy):
        action_values = previous.action_values
    else:
        if encoded.fill is None:
            assert isinstance(previous, Policy)
            table = previous.table.copy()
        else:
            table = _create_table(encoded.fill, row_count)
        _set_rows(table, encoded.rows, encoded.scores)
        return Policy(table, encoded.epsilon, encoded.temperature, encoded.untried_first)
    policy = LinearPolicy(action_values, encoded.epsilon or 0.0)
    if demotion := encoded.demotion:
        policy.demotion = Demotion(_create_table(demotion.fill, row_count), demotion.margin)
        _set_rows(policy.demotion.excess, demotion.rows, demotion.excess)
    return policy


def _encode_table(table: Array, rows: Array | None = None) -> tuple[bytes, bytes, bytes]:
    """Return the most common row, and the indices and content of `rows` or of all the others."""
    fill = b""
    if rows is None:
        bits = table.view(np.int64)  # in which NaN equals itself
        sample = bits[:: len(bits) // FILL_SAMPLE_SIZE + 1]
        distinct, counts = np.unique(sample, axis=0, return_counts=True)
        most_common = distinct[counts.argmax()]
        rows = np.flatnonzero((bits != most_common).any(axis=1))
        fill = most_common.view(float).astype("<f8").tobytes()
    return fill, rows.astype("<u4").tobytes(), table[rows].astype("<f8", copy=False).tobytes()


def _create_table(fill: bytes, row_count: int) -> Array:
    return np.tile(np.frombuffer(fill, "<f8"), (row_count, 1))


def _set_rows(table: Array, rows: bytes, content: bytes) -> None:
    table[np.frombuffer(rows, "<u4")] = np.frombuffer(content, "<f8").reshape(-1, table.shape[1])


def _encode_action_values(function: LinearActionValueFunction) -> EncodedActionValues:
    # Only the differences between actions matter, and float32 keeps those best near 0.
    row_maxima = np.fmax.reduce(function.weights, axis=1, keepdims=True)
    table = function.weights - np.nan_to_num(row_maxima)
    encoded = EncodedActionValues(
        basis=msgspec.to_builtins(function.basis, enc_hook=np.ndarray.tolist),
        actions=table.shape[1],
        scores=table.astype("<f4").tobytes(),
        regret=function.regret,
    )
    if isinstance(function, MaskedActionValueFunction):
        encoded.availability = function.availability.astype("<f4").tobytes()
    return encoded


def _decode_action_values(encoded: EncodedActionValues) -> LinearActionValueFunction:
    basis: Basis = msgspec.convert(encoded.basis, Basis, dec_hook=lambda _, items: np.array(items))
    table = np.frombuffer(encoded.scores, "<f4").reshape(-1, encoded.actions)
    if encoded.availability is None:
        return LinearActionValueFunction(basis, table, encoded.regret)
    availability = np.frombuffer(encoded.availability, "<f4").reshape(table.shape)
    return MaskedActionValueFunction(basis, table, encoded.regret, availability)
