"""Writing a few transitions directly into preallocated kernel inputs."""

from collections.abc import Sequence
from typing import Any

from rhostream_agents.learner import MAX_READ_AHEAD_ROWS
from rhostream_agents.problem import Problem
from rhostream_agents.td.steps import allocate_steps
from rhostream_agents.transitions import Transition


class RowBuffer:
    """Reusable `steps`, since allocating arrays costs ten times as much as learning."""

    def __init__(self, problem: Problem) -> None:
        self.steps = allocate_steps(MAX_READ_AHEAD_ROWS, problem)
        self.steps.next_allowed[:] = True
        self._get_active_rows = problem.features.active
        self._is_tiled = problem.is_tiled
        self._has_masks = False
        # Item assignment is twice as fast on a memoryview as on an array.
        self._views: list[Any] = [column.reshape(-1).data for column in self.steps]

    def write_rows(self, rows: Sequence[Transition]) -> None:
        """Overwrite the start of `steps` with up to MAX_READ_AHEAD_ROWS `rows`."""
        steps = self.steps
        states, actions, rewards, next_states, next_actions, _, flags, durations, streams = (
            self._views
        )
        get_active_rows = self._get_active_rows
        if self._has_masks:
            steps.next_allowed[:] = True
            self._has_masks = False
        for index, row in enumerate(rows):
            if self._is_tiled:
                steps.state[index] = get_active_rows(row.state)
                steps.next_state[index] = get_active_rows(row.next_state)
            else:
                (states[index],) = get_active_rows(row.state)
                (next_states[index],) = get_active_rows(row.next_state)
            actions[index] = row.action
            rewards[index] = row.reward
            next_actions[index] = row.next_action
            flags[index] = row.flags
            durations[index] = row.duration
            streams[index] = row.stream
            if row.next_allowed:
                steps.next_allowed[index] = False
                steps.next_allowed[index].put(row.next_allowed, True)
                self._has_masks = True
