"""The inputs of the regressions: the state fields, the action and the time."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.model_based.config import SplineConfig
from rhostream_agents.model_based.models.splines import NUMERIC_SHAPES, Input, Shape
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array


class InputLayout:
    """In order: the fields, the action, the time, and a sine and cosine for each periodic field.

    With time as an input, a change of the system is one more effect. Predictions are for now.
    """

    def __init__(self, problem: Problem, detect_changes: bool, config: SplineConfig) -> None:
        self._detect_changes = detect_changes
        self._config = config
        self._fields = problem.fields
        self._actions = np.array(problem.action_values or range(problem.actions), float)
        self.action = len(problem.fields)
        self.time = self.action + 1
        self._periodic = [
            n for n, field in enumerate(self._fields) if field.kind == FieldKind.PERIODIC
        ]

    def build_columns(self, states: Array, actions: Any, time: Any = math.inf) -> list[Array]:
        fields = [f.wrap_values(x) for f, x in zip(self._fields, states.T, strict=True)]
        angles = [fields[n] * (math.tau / self._fields[n].high) for n in self._periodic]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return [*fields, self._actions[actions], np.asarray(time, float), *waves]

    def describe_columns(self, columns: list[Array]) -> list[Input]:
        config, row_count = self._config, len(columns[0])
        count = math.log(max(row_count / config.min_regime_rows, 1), config.regime_growth)
        lengths = config.regime_growth ** np.arange(math.ceil(count) * self._detect_changes)[::-1]
        change_points = np.append(-1, row_count - config.min_regime_rows * lengths)
        action = Input(
            columns[self.action],
            (*NUMERIC_SHAPES, Shape.EQUALS),
            np.sort(self._actions),
            config.action_penalty,
            is_parent=len(self._actions) <= config.max_parent_actions,
        )
        time = Input(
            columns[self.time], (Shape.UP_TO,), change_points, config.time_penalty, is_slow=True
        )
        waves = (Input(wave, (Shape.LINE,)) for wave in columns[self.time + 1 :])
        return [
            *map(self._describe_field, self._fields, columns, strict=False),
            action,
            time,
            *waves,
        ]

    def _describe_field(self, field: Field, values: Array) -> Input:
        if field.kind == FieldKind.LABELS:
            return Input(values, (Shape.EQUALS,))
        has_levels = field.is_integer or field.kind == FieldKind.PERIODIC
        if has_levels and len(np.unique(values)) <= self._config.max_levels:
            return Input(values, (*NUMERIC_SHAPES, Shape.EQUALS))
        return Input(values, NUMERIC_SHAPES)

    def get_inputs(self, fields: Iterable[int]) -> set[int]:
        """Return the inputs that derive from `fields`."""
        input_count = self.time + 1 + 2 * len(self._periodic)
        return {index for index in range(input_count) if self.get_fields([index]) & set(fields)}

    def get_fields(self, inputs: Iterable[int]) -> set[int]:
        """Return the fields from which `inputs` derive."""
        return {
            index if index < self.action else self._periodic[(index - self.time - 1) // 2]
            for index in inputs
            if index not in (self.action, self.time)
        }
