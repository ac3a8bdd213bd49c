"""Step identifiers that deduplicate uploads, even after the agent's settings change."""

import zlib
from typing import Any

import numpy as np

from rhostream.log_import.log_reader import ParsedLog
from rhostream.protocol.imports import FLOAT_DTYPE, KEY_DTYPE, StepIds
from rhostream.settings.agents import AgentSettings
from rhostream.spaces.fields import DeclaredField, LabelField
from rhostream_agents.transitions import COMPUTED_REWARD, Array

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # for Fibonacci hashing


def identify_steps(log: ParsedLog, settings: AgentSettings) -> StepIds:
    step_seconds = settings.step_seconds
    transitions = log.transitions
    spaces = settings.spaces
    if log.is_sensor_history and step_seconds:
        return StepIds(
            b"", {}, (log.time - step_seconds / 2).astype(FLOAT_DTYPE).tobytes(), step_seconds
        )
    # The next state is excluded, because a longer export of the same log may change it.
    columns = {
        f"state.{name}": _get_stable_values(field, raw_values)
        for (name, field), raw_values in zip(
            spaces.fields.items(), transitions.state.T, strict=True
        )
    }
    columns["action"] = _get_stable_values(spaces.actions, transitions.action + spaces.actions.low)
    columns |= {} if transitions.has_flag(COMPUTED_REWARD) else {"reward": transitions.reward}
    checksums = {
        name: (_hash_columns(column) >> 56).astype(np.uint8).tobytes()
        for name, column in columns.items()
    }
    keys = _hash_columns(*compute_step_positions(log).T).astype(KEY_DTYPE).tobytes()
    # Include the times of a single-unit table, to detect steps that a bound agent observed live.
    if step_seconds and log.time.any() and (log.unit == log.unit[0]).all():
        return StepIds(keys, checksums, log.time.astype(FLOAT_DTYPE).tobytes(), step_seconds)
    return StepIds(keys, checksums, b"", None)


def compute_step_positions(log: ParsedLog) -> Array:
    """Return (unit, time, rank) per step; the rank orders the steps of that unit and time."""
    indices = np.arange(len(log.transitions))
    is_group_start = np.append(True, (np.diff(log.unit) != 0) | (np.diff(log.time) != 0))
    ranks = indices - np.maximum.accumulate(indices * is_group_start)
    return np.column_stack([log.unit, log.time, ranks]).astype(FLOAT_DTYPE)


def _get_stable_values(field: DeclaredField, raw_values: Array) -> Array:
    """Return `raw_values` with label indices replaced by hashes that ignore the labels' order."""
    if not isinstance(field, LabelField):
        return raw_values
    label_hashes = [zlib.crc32(x.encode()) if isinstance(x, str) else x for x in field.labels]
    return np.asarray(np.array(label_hashes, float)[raw_values.astype(int)])


def _hash_columns(*columns: Array) -> Array:
    hashes: Any = np.uint64(0)
    for column in columns:
        hashes = hashes ^ (column.astype(float) + 0.0).view(np.uint64)
        for _ in range(2):
            hashes = (hashes ^ hashes >> 32) * _HASH_MULTIPLIER
    return np.asarray(hashes)
