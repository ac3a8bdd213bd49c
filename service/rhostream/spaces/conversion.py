"""Conversion of transitions from the spaces that they were recorded in to other spaces."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rhostream.spaces.fields import DeclaredField, LabelField, ReadingField
from rhostream.spaces.spaces import Spaces
from rhostream_agents.safety.action_selection import ActionRecord
from rhostream_agents.transitions import NO_ACTION, Array, Transitions, expand_masks


class ConversionResult(NamedTuple):
    transitions: Transitions
    is_valid: Array  # per row; the content of an invalid row is undefined


class SpacesConverter:
    """A mapping from `old` to `new` spaces. Fields and labels match by name, as in a message."""

    def __init__(self, old: Spaces, new: Spaces) -> None:
        self._old = old
        self._new = new
        self.missing_fields = [name for name in new.fields if name not in old.fields]
        raw_actions = np.arange(old.actions.size) + float(old.actions.low)
        new_indices = _convert_column(old.actions, new.actions, raw_actions) - new.actions.low
        # Maps each old action index to its new index, or to NO_ACTION if it was removed.
        self.action_mapping = np.where(np.isnan(new_indices), NO_ACTION, new_indices).astype(
            np.int16
        )

    @property
    def is_lossless(self) -> bool:
        """Whether the declarations alone prove that every transition is convertible."""
        field_pairs = [(self._old.fields.get(name), new) for name, new in self._new.fields.items()]
        return NO_ACTION not in self.action_mapping and all(
            old is not None and _is_subset(old, new) for old, new in field_pairs
        )

    @property
    def has_same_bins(self) -> bool:
        """Whether shared binned fields are unchanged, so that a bin index still suffices."""
        old = self._old.fields
        new = self._new.fields
        binned_names = [
            field.name
            for field in self._old.problem.fields
            if not (field.is_discrete or field.is_tiled)
        ]
        return all(
            old[name].to_settings() == new[name].to_settings()
            for name in binned_names
            if name in new
        )

    def convert_states(self, states: Array) -> Array:
        """Convert raw `states`, with NaN for each value that its new field rejects."""
        converted = np.full((len(states), len(self._new.fields)), np.nan)
        old_indices = {name: index for index, name in enumerate(self._old.fields)}
        for index, (name, field) in enumerate(self._new.fields.items()):
            if name in old_indices:
                converted[:, index] = _convert_column(
                    self._old.fields[name], field, states[:, old_indices[name]]
                )
        return converted

    def convert_action_record(self, record: ActionRecord) -> ActionRecord | None:
        """Convert `record`, or return None if its state or action is not in the new spaces."""
        state = self.convert_states(np.array([record.state]))[0]
        action = self.action_mapping.item(record.action)
        if np.isnan(state).any() or action == NO_ACTION:
            return None
        return ActionRecord(tuple(state.tolist()), action, record.probability, record.flags)

    def convert_transitions(self, transitions: Transitions) -> ConversionResult:
        if self._old.fingerprint == self._new.fingerprint:
            return ConversionResult(transitions, np.ones(len(transitions), bool))
        converted = replace(
            transitions,
            state=self.convert_states(transitions.state),
            action=self.action_mapping[transitions.action],
            next_state=self.convert_states(transitions.next_state),
            next_action=np.append(self.action_mapping, np.int16(NO_ACTION))[
                transitions.next_action
            ],
            next_allowed=self._convert_masks(transitions.next_allowed),
        )
        is_valid = ~np.isnan(converted.state + converted.next_state).any(axis=1)
        is_valid &= converted.action != NO_ACTION
        is_valid &= expand_masks(converted.next_allowed, self._new.actions.size).any(axis=1)
        return ConversionResult(converted, is_valid)

    def _convert_masks(self, masks: Array) -> Array:
        """Convert action `masks`. A new action is allowed only in rows that forbade no action."""
        if not masks.shape[1]:
            return masks
        converted = np.repeat(masks.all(axis=1, keepdims=True), self._new.actions.size, axis=1)
        is_retained = self.action_mapping != NO_ACTION
        converted[:, self.action_mapping[is_retained]] = masks[:, is_retained]
        return converted


def _is_subset(old: DeclaredField, new: DeclaredField) -> bool:
    """Return whether `new` is certain to accept every value of `old`."""
    if repr(old.to_settings()) == repr(new.to_settings()):  # compare reprs, since True == 1
        return True
    return (
        isinstance(new, ReadingField) and new.bounds is not None and not isinstance(old, LabelField)
    )


def _convert_column(old: DeclaredField, new: DeclaredField, raw: Array) -> Array:
    """Convert the `raw` column of field `old` to field `new`, with NaN for invalid values."""
    if not isinstance(old, LabelField) and not isinstance(new, LabelField):
        return np.where(new.get_valid_mask(raw), raw, np.nan)
    unique_values, inverse = np.unique(raw, return_inverse=True)
    converted = np.full(len(unique_values), np.nan)
    for index, value in enumerate(old.decode_values(unique_values)):
        with suppress(ValueError):
            converted[index] = new.encode_value(value)
    return converted[inverse]
