"""The description of a task that a learner receives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.features.table import Table
from rhostream_agents.features.tiles import Tiles
from rhostream_agents.transitions import Array, Transitions, are_states_chained, expand_masks

# A table up to this size is soon fully visited, so it needs no function approximation.
MAX_SMALL_TABLE_CELLS = 256

type Ranges = dict[str, tuple[float, float]]  # by name, for the open-ended fields


class TaskFormulas(NamedTuple):
    """The task's declared reward and action mask formulas, vectorized over rows."""

    reward: Callable[[Array, Array, Array], Array] | None = None  # of state, action, next state
    allow: Callable[[Array], Array] | None = None  # from states to their masks
    field_indices: frozenset[int] = frozenset()  # the fields that the formulas read
    source_text: str = ""  # compared to detect a changed formula

    def compute_rewards(self, states: Array, actions: Array, next_states: Array) -> Array:
        """Return the rewards, or 0 without a formula. A non-finite one becomes min(0, others)."""
        if self.reward is None:
            return np.zeros(len(states))
        rewards = self.reward(states, actions, next_states)
        is_finite = np.isfinite(rewards)
        if is_finite.all():
            return rewards
        return np.where(is_finite, rewards, rewards[is_finite].min(initial=0))

    def restrict_masks(self, states: Array, masks: Array) -> Array:
        """Return `masks` restricted by `allow`, except in rows where no action would remain."""
        if self.allow is None:
            return masks
        allowed = self.allow(states)
        masks = expand_masks(masks, allowed.shape[1])
        return np.where((masks & allowed).any(axis=1, keepdims=True), masks & allowed, masks)


@dataclass(frozen=True)
class Problem:
    """A task's state fields, actions and formulas."""

    fields: tuple[Field, ...]
    actions: int
    tiling_count: int = 8
    formulas: TaskFormulas = TaskFormulas()  # noqa: RUF009
    action_values: tuple[float, ...] | None = None  # if the actions' labels are numbers

    @cached_property
    def is_tiled(self) -> bool:
        return any(field.is_tiled for field in self.fields)

    @cached_property
    def features(self) -> Table | Tiles:
        """The encoder. A state's value is the sum over the rows that `encode` returns for it."""
        return Tiles(self.fields, self.tiling_count) if self.is_tiled else Table(self.fields)

    def encode_transitions(self, transitions: Transitions) -> tuple[Array, Array]:
        """Return the feature rows of the states, and those of the next states."""
        states, next_states = transitions.state, transitions.next_state
        encode = self.features.encode
        if self.is_discrete:
            return encode(states), encode(next_states)
        if are_states_chained(states, next_states):  # the common case: encode each state once
            next_states = next_states[-1:]
        rows = encode(np.concatenate([states, next_states]))
        return rows[: len(states)], rows[len(rows) - len(states) :]

    def get_bin_centers(self, rows: slice | list[int] | Array) -> Array:
        """Return the state at the center of each of `rows`, in a table over the fields' bins."""
        table = Table(self.fields)
        indices = np.arange(*rows.indices(table.row_count)) if isinstance(rows, slice) else rows
        return table.get_bin_centers(np.asarray(indices, np.int64))

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a table with a value for each row and action."""
        return self.features.row_count, self.actions

    @property
    def dimensions(self) -> dict[str, int]:
        """The lengths that an `ArraySpec` may name."""
        return {
            "fields": len(self.fields),
            "fields + 2": len(self.fields) + 2,
            "actions": self.actions,
            "rows": self.features.row_count,
            "rows + 1": self.features.row_count + 1,
            "tilings": self.features.active_count,
        }

    @cached_property
    def is_discrete(self) -> bool:
        """Whether a state's row identifies the state exactly."""
        return all(field.is_discrete for field in self.fields)

    @property
    def can_generalize(self) -> bool:
        """Whether function approximation could do better than visiting every state-action pair."""
        if self.formulas.reward or not self.is_discrete:
            return True
        is_single_label = [field.kind for field in self.fields] == [FieldKind.LABELS]
        is_large = self.features.row_count * self.actions > MAX_SMALL_TABLE_CELLS
        return is_large and not is_single_label

    @property
    def ranges(self) -> Ranges:
        return {f.name: (f.low, f.high) for f in self.fields if f.is_open_ended}

    def replace_ranges(self, ranges: Mapping[str, tuple[float, float]]) -> Problem:
        fields = [
            replace(f, low=ranges[f.name][0], high=ranges[f.name][1]) if f.name in ranges else f
            for f in self.fields
        ]
        return replace(self, fields=tuple(fields)) if ranges else self
