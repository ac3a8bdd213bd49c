"""Joining an action to its outcome: for devices, ticks, `observe`, `decide` and messages alike."""

import math

from rhostream.spaces.rules import VariableValues
from rhostream.spaces.spaces import Spaces
from rhostream_agents.safety.action_selection import ActionRecord
from rhostream_agents.transitions import (
    COMPUTED_REWARD,
    LATE,
    OVERRIDDEN,
    TERMINATED,
    UNREWARDED,
    Transition,
)


class TransitionBuilder:
    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def build_transition(
        self,
        step: Transition,
        record: ActionRecord | None = None,
        inputs: VariableValues | None = None,
    ) -> Transition:
        """Complete the reported `step` in place, with the selection `record` that led to it.

        The formula computes a NaN reward from the states and `inputs`. If that raises Refusal, the
        step must not be learned.
        """
        if step.reward != step.reward:
            step.reward = self._spaces.compute_reward(
                step.state, step.action, step.next_state, inputs
            )
            step.flags |= COMPUTED_REWARD
        if step.flags & TERMINATED:
            step.next_allowed = None
        if record is not None:
            was_executed = step.action == record.action
            step.probability = record.probability if was_executed else math.nan
            step.flags |= record.flags if was_executed else record.flags | OVERRIDDEN
        return step

    def build_unrewarded(self, record: ActionRecord, is_retraction: bool = False) -> Transition:
        """Return an UNREWARDED row for `record`, or the retraction of such a row."""
        flags = UNREWARDED | LATE * is_retraction
        step = Transition(record.state, record.action, 0.0, record.state, flags=flags)
        return self.build_transition(step, record)
