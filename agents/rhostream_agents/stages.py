"""The stages through which every transition passes on its way to the learner.

A stage takes a batch, and yields the parts of it that the next stage gets. Code after a `yield`
runs once all later stages have processed that part. Whatever feeds back into learning happens at
fixed transition counts, so the result does not depend on the batch boundaries.
"""

import copy
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from rhostream_agents.features.range_monitor import WINDOW_STEPS
from rhostream_agents.learner import DivergenceError, IterativeLearner, PlanningLearner
from rhostream_agents.transitions import BY_LEARNER, FIRST, LATE, UNREWARDED, Transitions
lazy from rhostream_agents.agent import Agent

CHECK_STEPS = WINDOW_STEPS  # each check also closes a window of the range monitor
CELLS_PER_CHECK = 2000  # each CELLS_PER_CHECK table cells add a check between thorough reviews
# After EARLY_CHECK_COUNT checks, thorough reviews are LATE_SPACING_FACTOR times rarer.
EARLY_CHECK_COUNT = 200
LATE_SPACING_FACTOR = 8


class StageOptions(NamedTuple):
    is_frozen: bool = False  # the transitions are only counted
    is_learned: bool = False  # the learner has read them ahead
    is_retraining: bool = False  # the range fitter is training a new learner on them


type Parts = Iterable[Transitions]
type Stage = Callable[[Agent, Transitions, StageOptions], Parts]


def collect_fit_sample(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    """Keep the first transitions, to learn them again once the bins have been fitted to them."""
    fitter = agent.range_fitter
    is_skipped = options.is_frozen or options.is_retraining
    while not is_skipped and fitter.is_sampling and len(transitions):
        part = transitions[np.arange(min(len(transitions), fitter.steps_until_fit))]  # a copy
        yield part
        fitter.add_to_sample(agent, part)
        transitions = transitions[len(part) :]
    yield transitions


def split_unrewarded(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    """Record the actions without a reward, and yield the other rows, split at each check."""
    start = 0
    for stop in [*transitions.find_flagged_rows(UNREWARDED), len(transitions)]:
        while start < stop:
            end = int(min(stop, start + get_steps_until_check(agent)))
            yield _slice_rows(transitions, start, end)
            start = end
        if stop < len(transitions):
            _record_unrewarded(agent, transitions[stop : stop + 1], options.is_frozen)
        start = stop + 1


def count_and_check(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    """Add to the reward statistics, and check the learner after every CHECK_STEPS transitions."""
    agent.statistics.add_rows(transitions)
    if options.is_frozen:
        agent.broken_streams.update(np.unique(transitions.stream).tolist())
        return
    yield transitions
    if get_steps_until_check(agent) == CHECK_STEPS:
        _check_learner(agent)


def filter_outliers(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    """Quarantine each transition with an outlier, until a similar outlier confirms it."""
    if not agent.config.filters_outliers:
        yield transitions
        return
    thresholds = agent.config.outlier_thresholds
    row_count = len(transitions)
    start = 0
    while start < row_count:
        index = agent.outliers.accept_rows(transitions, start, thresholds)
        if start < index:
            yield _slice_rows(transitions, start, index)
        if index < row_count:
            outlier = transitions[np.array([index])]
            row_number = agent.statistics.transition_count - row_count + index + 1
            for confirmed in agent.outliers.handle_outlier(outlier, row_number, thresholds):
                agent.broken_streams.update(confirmed.stream.tolist())
                yield confirmed
                agent.broken_streams.update(confirmed.stream.tolist())
            agent.break_stream(outlier.stream.item())
        start = index + 1


def update_accounts(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    """Update the guard's loss budget, and the rates of missing rewards."""
    if agent.range_fitter.is_past_warm_up:  # before that, any row may prove to be an outlier
        agent.guard.add_rows(transitions, agent.problem.fields, agent.config.loss_limit)
    agent.missing_rewards.add_rewarded_rows(agent.problem, transitions)
    return (transitions,)


def mark_stream_breaks(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    """Flag as FIRST each transition whose predecessor in its stream did not reach the learner."""
    if agent.broken_streams:
        streams, first_rows = np.unique(transitions.stream, return_index=True)
        is_broken = [stream in agent.broken_streams for stream in streams.tolist()]
        agent.broken_streams.difference_update(streams.tolist())
        transitions = copy.replace(transitions, flags=transitions.flags.copy())
        transitions.set_flag(first_rows[is_broken], FIRST)
    return (transitions,)


def monitor_ranges(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    if monitor := agent.range_fitter.monitor:
        monitor.add_probes(transitions.state)
        monitor.buffer_rows(transitions)
    return (transitions,)


def apply_allow_formulas(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    if _needs_masks(agent):
        masks = agent.problem.formulas.restrict_masks(
            transitions.next_state, transitions.next_allowed
        )
        transitions = copy.replace(transitions, next_allowed=masks)
    return (transitions,)


def update_learner(agent: Agent, transitions: Transitions, options: StageOptions) -> Parts:
    if not (agent.has_diverged or options.is_learned):
        try:
            agent.learner.learn(transitions)
        except DivergenceError:
            agent.restore_checkpoint()
    return ()


STAGES: tuple[Stage, ...] = (
    collect_fit_sample,
    split_unrewarded,
    count_and_check,
    filter_outliers,
    update_accounts,
    mark_stream_breaks,
    monitor_ranges,
    apply_allow_formulas,
    update_learner,
)


def apply_stages(
    agent: Agent, transitions: Transitions, options: StageOptions, first_stage: int = 0
) -> None:
    for part in STAGES[first_stage](agent, transitions, options):
        apply_stages(agent, part, options, first_stage + 1)


def is_pass_through(agent: Agent) -> bool:
    """Return whether the stages would pass a rewarded non-outlier row to the learner unchanged."""
    changes_rows = agent.broken_streams or _needs_masks(agent)
    # The rates of missing rewards change the policy, so their update cannot be deferred.
    return not (
        changes_rows or agent.missing_rewards.is_active or agent.is_frozen or agent.has_diverged
    )


def get_steps_until_check(agent: Agent) -> float:
    if isinstance(agent.learner, PlanningLearner):
        return math.inf
    return CHECK_STEPS - agent.statistics.transition_count % CHECK_STEPS


def _needs_masks(agent: Agent) -> bool:
    # A planning learner applies the `allow` formulas itself.
    has_formula = agent.problem.formulas.allow is not None
    return has_formula and not isinstance(agent.learner, PlanningLearner)


def _slice_rows(transitions: Transitions, start: int, stop: int) -> Transitions:
    return transitions if stop - start == len(transitions) else transitions[start:stop]


def _record_unrewarded(agent: Agent, row: Transitions, is_frozen: bool) -> None:
    state = row.state[0]
    action = row.action.item()
    if agent.range_fitter.monitor and not is_frozen:
        agent.range_fitter.monitor.buffer_rows(row)
    if row.has_flag(FIRST) or not row.has_flag(LATE):
        agent.break_stream(row.stream.item())
    if row.has_flag(LATE):
        agent.missing_rewards.retract_missing_reward(agent.problem, state, action)
        return
    agent.guard.charge_missing_rewards(int(row.has_flag(BY_LEARNER)), agent.config.loss_limit)
    if not is_frozen:
        agent.missing_rewards.add_missing_reward(agent.problem, state, action, agent.statistics)


def _check_learner(agent: Agent) -> None:
    learner = agent.learner
    check_count = agent.statistics.transition_count // CHECK_STEPS
    spacing = 1 + math.prod(agent.problem.shape) // CELLS_PER_CHECK
    spacing *= 1 if check_count < EARLY_CHECK_COUNT else LATE_SPACING_FACTOR
    is_thorough = check_count % spacing == 0
    estimate = learner.estimate()
    if isinstance(learner, IterativeLearner) and not agent.has_diverged:
        if agent.divergence.detect_divergence(
            learner, estimate.td_error, agent.statistics, is_thorough
        ):
            agent.restore_checkpoint()
            estimate = agent.learner.estimate()
        else:
            learner.review_values(is_thorough)
    agent.convergence.add_sample(estimate.rho)
    agent.range_fitter.refit_if_due(agent)
