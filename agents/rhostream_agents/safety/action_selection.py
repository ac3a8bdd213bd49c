"""Action selection: which arm acts (the learner or the baseline), and its action."""

import math
from collections.abc import Callable
from enum import IntEnum, StrEnum
from random import Random
from typing import NamedTuple, NoReturn

import msgspec

from rhostream_agents.policies.distributions import Distribution, get_best_actions
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import BY_BASELINE, BY_LEARNER, NO_ACTION, AllowedActions, State

# An assignment period lasts the square root of its source's steps so far, but at least
# MIN_PERIOD_STEPS, times a random factor in PERIOD_FACTOR_RANGE.
MIN_PERIOD_STEPS = 16
PERIOD_FACTOR_RANGE = (0.5, 3.0)
GOLDEN_RATIO_STEP = (math.sqrt(5) - 1) / 2
STEP_JITTER = 0.02
FIRST_STEP_JITTER = 10  # large enough to make the first random number uniform


class Mode(StrEnum):
    LIVE = "live"
    GUARDED = "guarded"
    SHADOW = "shadow"
    FROZEN = "frozen"


class ActionReason(IntEnum):
    """Why an action was selected. The values are stored."""

    UNRECORDED = 0
    LIVE_MODE = 1
    FROZEN_MODE = 2
    SHADOW_MODE = 3
    LEARNER_TURN = 4
    BASELINE_TURN = 5
    BUDGET_EXHAUSTED = 6
    HELD = 7
    ONLY_ALLOWED = 8
    INPUT_FAULT = 9
    NO_OUTPUT = 10
    HANDED_BACK = 11
    STOPPED = 12


class MissingBaselineError(ValueError):
    """The source's mode requires a baseline action, and none was passed."""


class ActionRecord(Schema, array_like=True, gc=False):
    """A selected action, which becomes a transition once its outcome is known."""

    state: State  # empty if an input was faulty
    action: int
    probability: float  # NaN for the fallback
    flags: int  # for its transition: BY_LEARNER or BY_BASELINE, if the two compete
    reason: ActionReason = ActionReason.UNRECORDED


class Constraints(msgspec.Struct, frozen=True, gc=False):
    """The restrictions from the caller and the settings on one selection."""

    allowed: AllowedActions = None
    baseline: int | None = None
    fallback: int | None = None
    is_held: bool = False  # `hold` has reduced `allowed` to one action
    problems: frozendict[str, str] = frozendict()  # by the key of the formula that failed


def _raise_missing_callback(*arguments: object) -> NoReturn:
    raise TypeError("a context without `suspension` needs `get_distribution` and `draw_turn`")


class SelectionContext(msgspec.Struct):
    """The inputs of one selection. With a `suspension`, the default callbacks are never called."""

    state: State | None  # None if an input is faulty
    constraints: Constraints = Constraints()
    mode: Mode = Mode.LIVE
    get_distribution: Callable[[State], Distribution] = _raise_missing_callback
    draw_turn: Callable[[], ActionReason] = _raise_missing_callback  # called once, if guarded
    rng: Random = Random()
    suspension: ActionReason | None = None  # if set, the reason why the learner must not act


class Lease(NamedTuple):
    """The learner's quota from the loss budget."""

    steps: int = 0  # the steps that the learner may take before the guard receives their rewards
    share: float = 0.0  # the probability that an assignment period is the learner's


type AssignerState = tuple[float, int, int, bool]


class ArmAssigner:
    """Assigns each period of one source's switchback experiment to the learner or the baseline.

    A period is the learner's while its random number is below the learner's share. So a new share
    takes effect at once, and a fleet is always divided in that proportion.
    """

    def __init__(self, state: AssignerState = (1.0, 0, 0, False)) -> None:
        self._random_number, self._step_count, self._period_end, self._is_learner_period = state

    def get_state(self) -> AssignerState:
        return self._random_number, self._step_count, self._period_end, self._is_learner_period

    def draw_turn(self, lease: Lease, rng: Random) -> ActionReason:
        """Count a step, and return LEARNER_TURN or the reason why it is the baseline's."""
        if self.assign_step(lease.share, rng) and lease.steps > 0:
            return ActionReason.LEARNER_TURN
        return ActionReason.BASELINE_TURN if lease.steps > 0 else ActionReason.BUDGET_EXHAUSTED

    def assign_step(self, share: float, rng: Random) -> bool:
        """Count a step, and return whether it falls in a period of the learner."""
        # An interrupted period ends, or it would resume at each small rise of the share.
        is_interrupted = self._is_learner_period and self._random_number >= share
        if self._step_count >= self._period_end or is_interrupted:
            length = max(math.sqrt(self._step_count), MIN_PERIOD_STEPS)
            self._period_end = self._step_count + int(length * rng.uniform(*PERIOD_FACTOR_RANGE))
            # A low-discrepancy sequence, which bounds the gap between an arm's periods.
            jitter = rng.gauss(0, STEP_JITTER if self._step_count else FIRST_STEP_JITTER)
            self._random_number = (self._random_number + GOLDEN_RATIO_STEP + jitter) % 1
        self._step_count += 1
        self._is_learner_period = self._random_number < share
        return self._is_learner_period


def get_effective_mode(configured_mode: Mode | None, has_baseline: bool) -> Mode:
    """Return `configured_mode`, or without one, GUARDED for a source that has a baseline."""
    return configured_mode or (Mode.GUARDED if has_baseline else Mode.LIVE)


_MODE_REASONS = {
    Mode.LIVE: ActionReason.LIVE_MODE,
    Mode.FROZEN: ActionReason.FROZEN_MODE,
    Mode.SHADOW: ActionReason.SHADOW_MODE,
}
LEARNER_REASONS = frozenset(
    [ActionReason.LIVE_MODE, ActionReason.FROZEN_MODE, ActionReason.LEARNER_TURN]
)
SUSPENSIONS = frozenset(
    [
        ActionReason.INPUT_FAULT,
        ActionReason.NO_OUTPUT,
        ActionReason.HANDED_BACK,
        ActionReason.STOPPED,
    ]
)


def select_action(context: SelectionContext) -> ActionRecord:
    """Select the action for one step. The action is NO_ACTION if no arm or fallback can act.

    Raise MissingBaselineError if the baseline is needed and the caller passed none.
    """
    state = context.state
    constraints = context.constraints
    allowed = constraints.allowed
    if state is None or context.suspension:
        return _select_without_learner(context)
    reason = _MODE_REASONS.get(context.mode)
    if constraints.baseline is None and reason not in LEARNER_REASONS:
        raise MissingBaselineError(f"this source's mode is {context.mode}")
    reason = reason or context.draw_turn()
    if reason in LEARNER_REASONS:
        distribution = get_learner_distribution(context, state)
        action, probability = distribution.sample_action(allowed, context.rng)
        flags = 0 if constraints.baseline is None else BY_LEARNER
        record = ActionRecord(state, action, probability, flags, reason)
    else:
        assert constraints.baseline is not None
        record = ActionRecord(state, constraints.baseline, 1.0, BY_BASELINE, reason)
    if allowed and len(allowed) == 1:
        record.reason = ActionReason.HELD if constraints.is_held else ActionReason.ONLY_ALLOWED
    return record


def get_learner_distribution(context: SelectionContext, state: State) -> Distribution:
    """Return the distribution that `select_action` draws from when the learner acts."""
    distribution = context.get_distribution(state)
    constraints = context.constraints
    if constraints.baseline is not None and (
        context.mode is Mode.GUARDED
        # A frozen agent uses the baseline in a state where it has tried no allowed action.
        or (
            context.mode is Mode.FROZEN
            and not get_best_actions(distribution.scores, constraints.allowed)
        )
    ):
        return distribution.prefer_baseline(constraints.baseline, constraints.allowed)
    return distribution


def _select_without_learner(context: SelectionContext) -> ActionRecord:
    state = context.state or ()
    constraints = context.constraints
    reason = context.suspension or ActionReason.INPUT_FAULT
    if constraints.baseline is not None:
        return ActionRecord(state, constraints.baseline, 1.0, BY_BASELINE, reason)
    if constraints.fallback is None and reason is ActionReason.HANDED_BACK:
        raise MissingBaselineError("control was handed back")
    action = NO_ACTION if constraints.fallback is None else constraints.fallback
    return ActionRecord(state, action, math.nan, 0, reason)
