"""A slice of a policy: one or two fields vary, and a reference state fixes the others."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rhostream.core.state import AgentState
from rhostream.reporting.constraints import LOOKBACK_ROWS, ConstraintResolver
from rhostream.reporting.explanation import decode_state, mask_values
from rhostream_agents.features.discretization import RANGE_QUANTILES
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.learner import PlanningLearner
from rhostream_agents.transitions import Array, State

MAX_COLUMNS = 30
MAX_ROWS = 20
MAX_SINGLE_FIELD_COLUMNS = 500
STEP_MANTISSAS = (1, 2, 2.5, 5, 10)


@dataclass(frozen=True)
class Axis:
    """One page of a field's values. `before` and `after` are values on the adjacent pages."""

    name: str
    values: list[Any]
    selected: int  # the index of the value nearest to the reference state
    before: Any
    after: Any


@dataclass(frozen=True)
class Cell:
    """The greedy action and the baseline's action in one state, as indices."""

    action: int | None
    value: float  # the state value, or NaN
    unsure: bool
    rule: int | None


class _Dimension(NamedTuple):
    field_index: int
    raw_values: Array
    axis: Axis


class PolicySlice:
    """`axis_names` are the horizontal and vertical fields; by default, the most relevant."""

    def __init__(self, agent: AgentState, state: State, axis_names: list[str]) -> None:
        self._agent = agent
        self._state = state
        self._fields = agent.agent.problem.fields
        self._relevant_indices = agent.agent.learner.get_relevant_fields()
        sizes = (MAX_COLUMNS, MAX_ROWS) if len(self._fields) > 1 else (MAX_SINGLE_FIELD_COLUMNS,)
        pairs = zip(self._rank_fields(axis_names), sizes, strict=False)
        self._dimensions = [self._build_dimension(index, size) for index, size in pairs]

    def build_header(self) -> dict[str, Any]:
        spaces = self._agent.settings.spaces
        indices = self._relevant_indices
        return {
            # A list of pairs, since JavaScript reorders an object's numeric keys.
            "state": list(decode_state(spaces, self._state).items()),
            "fields": [field.to_settings() for field in spaces.fields.values()],
            "actions": [spaces.actions.get_label(action) for action in range(spaces.actions.size)],
            "axes": [dimension.axis for dimension in self._dimensions],
            "matter": None if indices is None else [self._fields[i].name for i in indices],
        }

    def iter_rows(self) -> Iterator[list[Cell]]:
        """Compute the rows lazily, so that the caller can yield to the event loop between them."""
        horizontal, *vertical = self._dimensions
        resolver = ConstraintResolver(self._agent)
        for raw_value in vertical[0].raw_values if vertical else [None]:
            states = np.tile(self._state, (len(horizontal.raw_values), 1))
            states[:, horizontal.field_index] = horizontal.raw_values
            if vertical:
                states[:, vertical[0].field_index] = raw_value
            yield self._compute_cells(states, resolver)

    def _compute_cells(self, states: Array, resolver: ConstraintResolver) -> list[Cell]:
        actions = []
        values = []
        baselines = []
        for state in map(tuple, states.tolist()):
            constraints = resolver.resolve_constraints(state)
            actions.append(self._agent.policy_view.get_greedy_action(state, constraints.allowed))
            values.append(
                mask_values(self._agent.policy_view.get_action_values(state), constraints)
            )
            baselines.append(constraints.baseline)
        indices = np.array([-1 if action is None else action for action in actions])
        support = self._agent.agent.learner.support(states)
        is_uncertain = support.is_uncertain(indices, np.array(values)).tolist()
        state_values = np.fmax.reduce(values, axis=1).tolist()
        cells = list(map(Cell, actions, state_values, is_uncertain, baselines, strict=True))
        if self._agent.agent.problem.is_tiled:  # tile coding gives even unvisited regions a value
            for column in np.flatnonzero(support.visit_counts.sum(axis=1) == 0):
                cells[column] = Cell(None, math.nan, False, baselines[column])
        return cells

    def _rank_fields(self, axis_names: list[str]) -> list[int]:
        """Return the indices of all fields: `axis_names` first, then by descending priority."""
        names = [field.name for field in self._fields]

        def get_priority(index: int) -> tuple[bool, bool, int]:
            is_relevant = self._relevant_indices is None or index in self._relevant_indices
            field = self._fields[index]
            return is_relevant, field.kind == FieldKind.PERIODIC, field.size

        indices = [names.index(name) for name in axis_names if name in names]
        indices += sorted(range(len(names)), key=get_priority, reverse=True)
        return list(dict.fromkeys(indices))

    def _build_dimension(self, field_index: int, page_size: int) -> _Dimension:
        field = self._fields[field_index]
        if field.is_discrete or field.kind == FieldKind.LABELS:
            raw_values = np.arange(field.low, field.high + 1)
        elif self._relevant_indices is None:
            raw_values = _round_bin_centers(field)
        else:
            raw_values = self._build_grid(field_index, min(page_size, MAX_COLUMNS))
        nearest_index = int(abs(raw_values - field.wrap_values(self._state[field_index])).argmin())
        start = nearest_index // page_size * page_size
        declared_field = self._agent.settings.spaces.fields[field.name]
        before, after = (
            declared_field.decode_values(raw_values[[index]])[0]
            if 0 <= index < len(raw_values)
            else None
            for index in (start - 1, start + page_size)
        )
        page = raw_values[start : start + page_size]
        axis = Axis(
            field.name, declared_field.decode_values(page), nearest_index - start, before, after
        )
        return _Dimension(field_index, page, axis)

    def _build_grid(self, field_index: int, max_count: int) -> Array:
        """Return round numbers that span the field's recent range, for a learner without bins."""
        field = self._fields[field_index]
        learner = self._agent.agent.learner
        low, high = field.low, field.high
        rows = (
            learner.get_recent_rows(LOOKBACK_ROWS) if isinstance(learner, PlanningLearner) else None
        )
        if rows and field.kind != FieldKind.PERIODIC:
            low, high = np.quantile(
                rows.state[:, field_index], RANGE_QUANTILES, method="nearest"
            ).tolist()
            if not 2 * low - high <= (value := self._state[field_index]) <= 2 * high - low:
                low, high = min(low, value), max(high, value)
        min_step = max((high - low) / (max_count - 3), field.is_integer) or 1.0
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        steps = (magnitude * mantissa for mantissa in STEP_MANTISSAS)
        step = next(x for x in steps if x >= min_step and (x.is_integer() or not field.is_integer))
        last_index = math.ceil(high / step) - (field.kind == FieldKind.PERIODIC)
        grid = _round_values(np.arange(math.floor(low / step), last_index + 1) * step, step / 10)
        return np.unique(grid.clip(field.low, field.high)) if field.is_bounded else grid


def _round_bin_centers(field: Field) -> Array:
    centers = field.get_bin_centers(np.arange(field.size))
    if field.is_integer:
        return np.unique(np.floor(centers))
    return _round_values(centers, (field.high - field.low) / field.size / 4)


def _round_values(values: Array, tolerance: float) -> Array:
    """Round `values` to the fewest digits that keep the error within `tolerance`."""
    return np.asarray(values.round(-math.floor(math.log10(tolerance))))
