"""The formulas in an agent's settings: the reward, the baseline and the allowed actions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.spaces.fields import DeclaredField, DiscreteField, LabelField, ReadingField
from rhostream.spaces.formulas import ColumnGetter, Formula, LabelEncoder
from rhostream_agents.problem import TaskFormulas
from rhostream_agents.safety.action_selection import Constraints, MissingBaselineError
from rhostream_agents.settings import SettingError, Settings
from rhostream_agents.transitions import (
    NO_ACTION,
    AllowedActions,
    Array,
    State,
    get_allowed_actions,
)

_FormulaText = Annotated[str, msgspec.Meta(description="a formula, in quotes")]
NEXT_PREFIX = "next."
LAST_ACTION = "last_action"  # a bound agent's running action

type VariableValues = Mapping[str, float]  # raw, by the name of a field or an input


class RuleSettings(Settings, frozen=True):
    reward: _FormulaText | None = None
    cost: _FormulaText | None = None
    baseline: _FormulaText | None = None
    allow: (
        Annotated[dict[Any, str], msgspec.Meta(description="a formula for each action")] | None
    ) = None
    # A binding generates these two: its inputs that are not state fields, and its counters.
    named_inputs: tuple[str, ...] = ()
    meters: tuple[str, ...] = ()


class Rules:
    def __init__(
        self, settings: RuleSettings, fields: Mapping[str, DeclaredField], actions: DiscreteField
    ):
        self._field_indices = {name: index for index, name in enumerate(fields)}
        self._actions = actions
        self._periods = {
            name: field.bounds[1]
            for name, field in fields.items()
            if isinstance(field, ReadingField) and field.is_periodic and field.bounds
        }
        encoder = LabelEncoder()
        state_variables = {name: get_labels(field) for name, field in fields.items()}
        self._settings = settings
        self._extra_inputs = set(settings.named_inputs)
        self.input_names = list(dict.fromkeys([*settings.named_inputs, *settings.meters]))
        state_variables |= {
            name: get_labels(actions) if name == LAST_ACTION else None
            for name in settings.named_inputs
        }
        step_variables = {NEXT_PREFIX + name: labels for name, labels in state_variables.items()}
        step_variables |= state_variables | {"action": get_labels(actions)}
        labels = [actions.get_label(action) for action in range(actions.size)]
        self._action_values = encoder.encode_labels(labels)

        if settings.reward is not None and settings.cost is not None:
            raise SettingError("cost: cannot be combined with reward; a cost is a negative reward")
        key = "reward" if settings.cost is None else "cost"
        self.reward: Formula | None = None
        if (text := getattr(settings, key)) is not None:
            self.reward = Formula(key, text, step_variables, encoder).require_numbers()
        external_names = {*self.input_names, *(NEXT_PREFIX + name for name in self._extra_inputs)}
        self.reward_input_names = (
            self.reward.variable_names & external_names if self.reward else set()
        )
        self.has_reward_inputs = bool(self.reward_input_names)
        # A planner can evaluate only the terms that depend on states; the rest is learned.
        self._state_reward = self.reward
        if self.reward and self.has_reward_inputs:
            self._state_reward = self.reward.drop_terms_using(external_names)
        self.baseline = None
        if settings.baseline is not None:
            self.baseline = Formula("baseline", settings.baseline, state_variables, encoder)
            if undeclared := self.baseline.string_results - set(labels):
                raise SettingError(
                    f"baseline: {min(undeclared)!r} is not one of {format_value(labels)}"
                )
            if not self.baseline.string_results and all(isinstance(label, str) for label in labels):
                raise SettingError(
                    f"baseline: must give one of {format_value(labels)}, not a number"
                )
        self.allow: dict[int, Formula] = {}
        for label, text in (settings.allow or {}).items():
            try:
                action = actions.get_index(label)
            except ValueError as error:
                raise SettingError(f"allow: {error}") from None
            formula = Formula(f"allow.{label}", text, state_variables, encoder)
            self.allow[action] = formula.require_numbers()
        self._state_allow = {a: f for a, f in self.allow.items() if self._is_state_only(f)}
        selection_formulas = [*self.allow.values(), *filter(None, [self.baseline])]
        self.selection_variables = {
            name for formula in selection_formulas for name in formula.variable_names
        }
        self.has_state_constraints = any(map(self._is_state_only, selection_formulas))

    def _is_state_only(self, formula: Formula) -> bool:
        return not formula.variable_names & self._extra_inputs

    def to_settings(self) -> dict[str, Any]:
        texts: dict[str, Any] = {f.key: f.text for f in (self.reward, self.baseline) if f}
        allow = {str(self._actions.get_label(a)): formula.text for a, formula in self.allow.items()}
        inputs = {key: list(getattr(self._settings, key)) for key in ("named_inputs", "meters")}
        return texts | {key: value for key, value in {"allow": allow, **inputs}.items() if value}

    def to_task_formulas(self) -> TaskFormulas:
        formulas = [*self._state_allow.values(), *filter(None, [self._state_reward])]
        names = {name for formula in formulas for name in formula.variable_names}
        return TaskFormulas(
            partial(self._evaluate_reward, self._state_reward, {}) if self._state_reward else None,
            self.compute_masks if self._state_allow else None,
            frozenset(
                i for name, i in self._field_indices.items() if {name, NEXT_PREFIX + name} & names
            ),
            "\n".join(f"{formula.key} = {formula.text}" for formula in formulas),
        )

    def _make_column_getter(
        self,
        state: Any,
        action: Any = 0,
        next_state: Any = (),
        inputs: VariableValues | None = None,
    ) -> ColumnGetter:
        """Return a getter of formula variables. A state has a number or a column per field."""

        def get_column(name: str) -> Any:
            if inputs and name in inputs:
                return self._wrap_periodic(name, inputs[name])
            if name == "action" and len(next_state):
                return action + float(self._actions.low)
            if name in self._field_indices:
                return self._wrap_periodic(name, state[self._field_indices[name]])
            name = name.removeprefix(NEXT_PREFIX)
            return self._wrap_periodic(name, next_state[self._field_indices[name]])

        return get_column

    def _wrap_periodic(self, name: str, raw_value: Any) -> Any:
        return raw_value % period if (period := self._periods.get(name)) else raw_value

    def compute_rewards(
        self,
        states: Array,
        actions: Array,
        next_states: Array,
        inputs: VariableValues | None = None,
    ) -> Array:
        assert self.reward is not None
        if self.has_reward_inputs and not inputs:
            raise Refusal(
                RefusalReason.MISSING_KEY, "reward: is missing, and its formula names inputs"
            )
        return self._evaluate_reward(self.reward, inputs, states, actions, next_states)

    def _evaluate_reward(
        self,
        formula: Formula,
        inputs: VariableValues | None,
        states: Array,
        actions: Array,
        next_states: Array,
    ) -> Array:
        values = formula(self._make_column_getter(states.T, actions, next_states.T, inputs))
        return np.asarray(np.zeros(len(states)) + (-values if formula.key == "cost" else values))

    def compute_masks(self, states: Array) -> Array:
        """Return the allowed actions, of shape (states, actions). A row may be all False."""
        masks = np.ones((len(states), self._actions.size), bool)
        get_column = self._make_column_getter(states.T)
        for action, formula in self._state_allow.items():
            masks[:, action] = abs(formula(get_column)) > 0
        return masks

    def restrict_actions(self, state: State, offered: AllowedActions) -> AllowedActions:
        """Return the actions among `offered` that may be taken in `state`."""
        return self.resolve_constraints(self._get_field_values(state), offered, NO_ACTION).allowed

    def constrain_state(
        self, state: State, offered: AllowedActions, baseline: int | None
    ) -> Constraints:
        """Call `resolve_constraints` for `state`; raise `Refusal` if the baseline fails."""
        if not self.has_state_constraints:
            return Constraints(offered, baseline)
        constraints = self.resolve_constraints(self._get_field_values(state), offered, baseline)
        if error := constraints.problems.get("baseline"):
            raise Refusal(RefusalReason.BAD_ACTION, f"baseline: {error}")
        return constraints

    def resolve_constraints(
        self,
        values: VariableValues,
        offered: AllowedActions = None,
        baseline: int | None = None,
        *,
        held_action: int | None = None,
        fallback: int | None = None,
        running_action: int | None = None,
    ) -> Constraints:
        """Apply the formulas that can be evaluated on `values`, and then the hold.

        If `allow` leaves none of `offered`, it is ignored. A hold yields to `allow`. The caller's
        `baseline` replaces that of the settings, and it and `fallback` move to the nearest allowed
        action. Without a `fallback`, one is chosen if `running_action` must end.
        """
        get_column = self._make_column_getter((), inputs=values)
        errors = {}
        mask = [True] * self._actions.size
        for action, formula in self.allow.items():
            mask[action] = not formula.variable_names <= values.keys() or bool(
                abs(formula(get_column)) > 0
            )
        allowed = (
            get_allowed_actions(mask) if offered is None else tuple(a for a in offered if mask[a])
        )
        if allowed == ():
            errors["allow"] = "forbids every action"
            allowed = offered
        is_held = held_action is not None and (allowed is None or held_action in allowed)
        if is_held and held_action is not None:
            allowed = (held_action,)
        if baseline is None and self.baseline and self.baseline.variable_names <= values.keys():
            try:
                baseline = self._evaluate_baseline(get_column)
            except ValueError as error:
                errors["baseline"] = str(error)
        is_restricted = is_held or (any(mask) and not all(mask))
        if fallback is None and is_restricted and allowed and running_action not in allowed:
            fallback = running_action or 0
        return Constraints(
            allowed=allowed,
            baseline=_get_nearest_action(baseline, allowed),
            fallback=_get_nearest_action(fallback, allowed),
            is_held=is_held,
            problems=frozendict(errors),
        )

    def _get_field_values(self, state: State) -> VariableValues:
        return dict(zip(self._field_indices, state, strict=True))

    def _evaluate_baseline(self, get_column: ColumnGetter) -> int:
        assert self.baseline is not None
        value = self.baseline(get_column)
        if (matches := np.flatnonzero(self._action_values == value)).size == 1:
            return int(matches.item(0))
        try:
            action = self._actions.get_index(value)  # allows for rounding error
        except ValueError:
            action = None
        # Several exact matches are ids that float64 cannot distinguish. The lookup also accepts
        # the index of a string label, which a formula must not use.
        if matches.size or action is None or isinstance(self._actions.get_label(action), str):
            raise ValueError(f"the formula gives {value:g} in this state, which is not an action")
        return action


def _get_nearest_action(action: int | None, allowed: AllowedActions) -> int | None:
    if action is None or not allowed:
        return action
    return min(allowed, key=lambda other: abs(other - action))


def build_missing_baseline_refusal(error: MissingBaselineError) -> Refusal:
    message = f"baseline: is missing, and {error}: pass what your rule would do"
    return Refusal(RefusalReason.MISSING_KEY, message)


def get_labels(field: DeclaredField) -> Sequence[Any] | None:
    return field.labels if isinstance(field, LabelField) else None
