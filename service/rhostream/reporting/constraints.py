"""The constraints on an agent in a hypothetical state: `allow`, `hold` and the baseline."""

from functools import cached_property

import numpy as np
lazy from scipy.spatial import KDTree

from rhostream.core.state import AgentState
from rhostream.settings.binding import HOLD_TICKS_FIELD
from rhostream.spaces.rules import LAST_ACTION
from rhostream_agents.learner import PlanningLearner
from rhostream_agents.safety.action_selection import Constraints
from rhostream_agents.transitions import BY_BASELINE, Array, State, Transitions

LOOKBACK_ROWS = 8192
NEIGHBOR_RADIUS = 0.05  # the unit is a continuous field's range


class ConstraintResolver:
    """Inputs that are not state fields keep their values from the last tick."""

    def __init__(self, state: AgentState) -> None:
        self._spaces = state.settings.spaces
        self._agent = state.agent
        self._is_bound = state.settings.binding is not None
        self._fallback = state.settings.fallback_action
        self._inputs = state.control.tick.values if state.control.tick else {}

    def resolve_constraints(self, state: State, is_faulty: bool = False) -> Constraints:
        """Return the constraints. `is_faulty` omits fields that the last tick could not read."""
        rules = self._spaces.rules
        fields = dict(zip(self._spaces.fields, state, strict=True))
        values = self._inputs | {
            k: v for k, v in fields.items() if not is_faulty or k in self._inputs
        }
        running_action = None
        if LAST_ACTION in values and self._is_bound:
            running_action = int(values[LAST_ACTION]) - self._spaces.actions.low
        is_held = (
            self._is_bound
            and HOLD_TICKS_FIELD in self._spaces.fields
            and values[HOLD_TICKS_FIELD] > 0
        )
        return rules.resolve_constraints(
            values,
            baseline=None if rules.baseline else self._find_nearest_baseline(state),
            held_action=running_action if is_held else None,
            fallback=self._fallback,
            running_action=running_action,
        )

    def _find_nearest_baseline(self, state: State) -> int | None:
        """Return the caller's baseline action in the nearest neighbour of `state`, if any."""
        if not (rows := self._baseline_rows):
            return None
        distance, row = self._tree.query(
            self._normalize_states(np.array(state)), p=np.inf, distance_upper_bound=1
        )
        return int(rows.action[row]) if np.isfinite(distance) else None

    @cached_property
    def _baseline_rows(self) -> Transitions | None:
        learner = self._agent.learner
        if not (self._agent.guard.has_baseline and isinstance(learner, PlanningLearner)):
            return None
        rows = learner.get_recent_rows(LOOKBACK_ROWS)
        return rows and rows[rows.flags & BY_BASELINE != 0]

    def _normalize_states(self, states: Array) -> Array:
        """Scale `states` so that neighbours differ by less than 1 in each field."""
        columns = zip(self._agent.problem.fields, states.T, strict=True)
        normalized_columns = [
            f.wrap_values(x) / (0.5 if f.is_discrete else NEIGHBOR_RADIUS * (f.high - f.low))
            for f, x in columns
        ]
        return np.array(normalized_columns).T

    @cached_property
    def _tree(self) -> KDTree:
        assert self._baseline_rows is not None
        return KDTree(self._normalize_states(self._baseline_rows.state))
