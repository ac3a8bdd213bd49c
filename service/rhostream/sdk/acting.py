"""`act` and `decide`, which are the same with a broker and without."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from random import Random
from typing import Any

import numpy as np

from rhostream.core.decisions import (
    Decision,
    DecisionQueue,
    RawOutcome,
    RawRecord,
    RewardTimeoutConfig,
)
from rhostream.core.pending_actions import PendingActions
from rhostream.errors import Refusal
from rhostream.protocol.transition_builder import TransitionBuilder
from rhostream.protocol.transitions import make_transition
from rhostream.sdk.vectors import (
    AutoresetTracker,
    CopyStep,
    get_copy_source,
    split_batch,
    validate_equal_lengths,
)
from rhostream.spaces.rules import build_missing_baseline_refusal
from rhostream.spaces.spaces import Spaces
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.safety.action_selection import (
    ActionReason,
    ActionRecord,
    ArmAssigner,
    Constraints,
    Lease,
    MissingBaselineError,
    Mode,
    SelectionContext,
    get_effective_mode,
    select_action,
)
from rhostream_agents.transitions import (
    BY_BASELINE,
    BY_LEARNER,
    Array,
    State,
    Transition,
    Transitions,
)

_UNCONSTRAINED = Constraints()


class ActingAgent(ABC):
    _has_baseline = False  # it has been given one at any time

    def _start_acting(
        self, lock: AbstractContextManager[Any], timeouts: RewardTimeoutConfig, rng: Random
    ) -> None:
        """Start with nothing pending. `lock` guards all that threads share."""
        self._lock = lock
        self._rng = rng
        self._autoreset = AutoresetTracker()
        self._pending = PendingActions(lambda: self.spaces.problem.fields, self._report_unrewarded)
        self._assigners: defaultdict[str, ArmAssigner] = defaultdict(ArmAssigner)
        self._unaccounted_count = 0  # the learner's actions that the guard has not seen
        self._decisions = DecisionQueue(
            lock=lock,
            on_outcome=lambda *step: self._report_step(partial(self._build_decided, *step)),
            get_reward_range=self._get_reward_range,
            config=timeouts,
        )

    @property
    @abstractmethod
    def spaces(self) -> Spaces: ...

    @property
    @abstractmethod
    def _configured_mode(self) -> Mode | None: ...

    @property
    def _is_handed_back(self) -> bool:
        return False

    @abstractmethod
    def _get_remaining_lease(self) -> Lease: ...

    @abstractmethod
    def _get_distribution(self, state: State) -> Distribution: ...

    @abstractmethod
    def _report_step(self, build: Callable[[], Transition]) -> None:
        """Take a transition whose caller has moved on, and can neither wait nor be told."""

    def _get_reward_range(self) -> tuple[float, float]:
        return self.spaces.reward_range

    def act_many(self, states: Any, allowed: Any = None, baselines: Any = None) -> Array:
        """Return an action for each of `states`, such as those of a vector environment."""
        rows = split_batch(states, "states")
        masks = [None] * len(rows) if allowed is None else list(allowed)
        rules = [None] * len(rows) if baselines is None else split_batch(baselines, "baselines")
        validate_equal_lengths(states=rows, allowed=masks, baselines=rules)
        actions = [
            self._get_any_action(mask)
            if index in self._autoreset.resetting_copies
            else self._act_for_copy(index, state, mask, rule)
            for index, (state, mask, rule) in enumerate(zip(rows, masks, rules, strict=True))
        ]
        return np.array(actions, None if len(set(map(type, actions))) == 1 else object)

    def reset_vector(self) -> None:
        """Call it after resetting a vector environment by hand, so that no step is left out."""
        self._autoreset.resetting_copies = set()

    def decide(self, state: Any, allowed: Any = None, baseline: Any = None) -> Decision:
        """Like `act`, for a reward that comes later. It needs no `observe`."""
        with self._lock:
            action, record = self._select_action(state, allowed, baseline, "")
            probability, flags = (
                (record.probability, record.flags) if record else (1.0, BY_BASELINE)
            )
            raw_record = RawRecord(copy_value(state), action, probability, flags)
            return self._decisions.add_decision(raw_record, copy_value(allowed))

    @property
    def timed_out(self) -> int:
        """The number of decisions whose reward has not come in time."""
        return self._decisions.timeout_count

    @property
    def _unobserved_count(self) -> int:
        """The learner's guarded actions that are not transitions yet."""
        return self._pending.learner_count + self._decisions.learner_count

    def _act_for_source(self, state: Any, allowed: Any, baseline: Any, source: str) -> Any:
        with self._lock:
            action, record = self._select_action(state, allowed, baseline, source)
            if record is not None:
                self._pending.add_record(record, source)
        return action

    def _act_for_copy(self, index: int, state: Any, allowed: Any, baseline: Any) -> Any:
        return self._act_for_source(state, allowed, baseline, get_copy_source(index))

    def _get_any_action(self, allowed: Any) -> Any:
        """For a copy that only resets. At an episode's end, its mask may allow nothing."""
        spaces = self.spaces
        with suppress(Refusal):
            return spaces.actions.get_label(min(spaces.encode_allowed(allowed) or [0]))
        return spaces.actions.get_label(0)

    def _select_action(
        self, state: Any, allowed: Any, baseline: Any, source: str
    ) -> tuple[Any, ActionRecord | None]:
        """Return the action's label, and its record; None if there is no policy yet."""
        spaces = self.spaces
        raw_state = spaces.encode_state(state)
        constraints = _UNCONSTRAINED
        if allowed is not None or baseline is not None or spaces.rules.has_state_constraints:
            offered = spaces.encode_allowed(allowed)
            rule = spaces.encode_baseline(baseline, offered)
            constraints = spaces.rules.constrain_state(raw_state, offered, rule)
            self._has_baseline |= constraints.baseline is not None
        context = SelectionContext(
            raw_state,
            constraints,
            get_effective_mode(self._configured_mode, self._has_baseline),
            self._get_distribution,
            lambda: self._assigners[source].draw_turn(self._get_remaining_lease(), self._rng),
            self._rng,
            ActionReason.HANDED_BACK if self._has_baseline and self._is_handed_back else None,
        )
        try:
            record = select_action(context)
        except MissingBaselineError as error:
            raise build_missing_baseline_refusal(error) from None
        self._unaccounted_count += record.flags == BY_LEARNER
        return spaces.actions.get_label(record.action), record

    def _read_vector_steps(
        self, columns: tuple[Any, ...], info: Any, autoreset: bool
    ) -> list[CopyStep]:
        """Return a step for each copy. If one is invalid, raise Refusal before any is taken."""
        keys = "states", "actions", "rewards", "next_states", "terminated", "truncated"
        resetting = self._autoreset.resetting_copies
        steps = self._autoreset.split_steps(
            dict(zip(keys, columns, strict=True)), info or {}, autoreset
        )
        builder = TransitionBuilder(self.spaces)
        for step in steps:
            try:
                builder.build_transition(
                    make_transition(self.spaces, *step.transition, step.optional)
                )
            except Refusal as refusal:
                self._autoreset.resetting_copies = resetting
                raise Refusal(refusal.reason, f"copy {step.copy_index}: {refusal}") from None
        return steps

    def _build_observed(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        optional: Mapping[str, Any],
        source: str = "",
    ) -> Transition:
        spaces = self.spaces
        step = make_transition(spaces, state, action, reward, next_state, optional)
        record = self._pending.take_record(step.state, step.action, source)
        try:
            return TransitionBuilder(spaces).build_transition(step, record)
        except Refusal:
            if record:  # the caller may report this step again, with its reward
                self._pending.add_record(record, source)
            raise

    def _build_decided(self, raw_record: RawRecord, outcome: RawOutcome | None) -> Transition:
        spaces = self.spaces
        state, action, probability, flags = raw_record
        record = ActionRecord(
            spaces.encode_state(state), spaces.encode_action(action), probability, flags
        )
        if outcome is None:
            return TransitionBuilder(spaces).build_unrewarded(record)
        reward, next_state, optional, outcome_flags = outcome
        step = make_transition(spaces, state, action, reward, next_state, optional)
        step.flags |= outcome_flags
        return TransitionBuilder(spaces).build_transition(step, record)

    def _report_unrewarded(self, record: ActionRecord) -> None:
        self._report_step(lambda: TransitionBuilder(self.spaces).build_unrewarded(record))

    def _attribute_batch(self, batch: Transitions, source: str = "") -> None:
        """Add to `batch` who selected each action and with what probability, where `act` did."""
        pending = self._pending
        if not (pending_count := len(pending)):
            return
        builder = TransitionBuilder(self.spaces)
        rows = zip(batch.state.tolist(), batch.action.tolist(), strict=True)
        for index, (state, action) in enumerate(rows):
            if record := pending.take_record(tuple(state), action, source):
                row = builder.build_transition(Transition((), action, 0.0, ()), record)
                batch.probability[index] = row.probability
                batch.set_flag(index, row.flags)
                if not len(pending):
                    break
        if len(batch) > pending_count:  # or one stray `act` would slow down every later batch
            pending.discard_unguarded()


def copy_value(value: Any) -> Any:
    """Return a copy that the caller's later changes do not reach."""
    if isinstance(value, Mapping):
        return {key: copy_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_value(item) for item in value]
    return copy.copy(value) if isinstance(value, np.ndarray | set) else value
