"""The health checks that the page, `rhostream status` and the alerts share."""

from collections.abc import Iterator

import numpy as np

from rhostream.controller.gaps import GapReason
from rhostream.core import timeline
from rhostream.core.ingestion import MessageProcessor
from rhostream.core.refusals import LossWindow
from rhostream.core.state import AgentState
from rhostream.errors import format_duration
from rhostream.reporting.health_issues import (
    Health,
    HealthIssue,
    IssueKind,
    WorkerFaults,
    create_issue,
    summarize_health,
)
from rhostream.reporting.wording import describe_gap
from rhostream_agents.safety.advantage import VERDICT_WORSE, Advantage

STALL_TIMEOUT_SECONDS = 600
MAX_LOSS_FRACTION = 0.5  # a higher message loss is a failure, not a warning
# `_detect_reward_drop` compares the reward rate in a recent window with that in a reference window,
# whose age is measured from the start of the recent window.
RECENT_WINDOW_SECONDS = 600
MIN_WINDOW_STEPS = 10_000
MIN_REFERENCE_AGE_SECONDS = 1800
MAX_REFERENCE_AGE_SECONDS = MIN_REFERENCE_AGE_SECONDS + 6 * 3600
MAX_RELATIVE_DROP = 0.1


def assess_health(
    processor: MessageProcessor, faults: WorkerFaults, advantage: Advantage, now: float
) -> Health:
    agent = processor.state.agent
    issues = faults.get_issues()
    if agent.has_diverged:
        issues.append(
            create_issue(IssueKind.DIVERGED, "the learner was stopped at its last sound policy")
        )
    issues += _detect_message_loss(processor, now)
    if not (faults.store or faults.broker):  # either would explain missing input
        issues += _detect_missing_input(processor, now)
    if advantage.is_negative:
        issues.append(create_issue(IssueKind.LEARNER_WORSE, f"the learner does {VERDICT_WORSE}"))
    issues += _detect_reward_drop(processor.state, now)
    if not agent.statistics.transition_count:
        return summarize_health(issues, "waiting for transitions")
    return summarize_health(issues, "frozen" if agent.is_frozen else "learning")


def _detect_message_loss(processor: MessageProcessor, now: float) -> Iterator[HealthIssue]:
    transition_count = processor.state.agent.statistics.transition_count
    refusals = processor.refusals

    def describe_loss(kind: IssueKind, window: LossWindow, text: str) -> HealthIssue:
        total_count = window.get_total_count(transition_count)
        message = f"{window.loss_count:,} of the last {total_count:,} {text}"
        return create_issue(kind, message, window.loss_count > MAX_LOSS_FRACTION * total_count)

    if refusals.loss_window.is_active(now, transition_count):
        last = refusals.recent_records[0]
        text = f"messages were refused; the last, from {last.source!r}: {last.message}"
        yield describe_loss(IssueKind.REFUSING, refusals.loss_window, text)
    if processor.state.loss_window.is_active(now, transition_count):
        yield describe_loss(
            IssueKind.MISSING, processor.state.loss_window, "transitions were lost on the way"
        )


def _detect_missing_input(processor: MessageProcessor, now: float) -> Iterator[HealthIssue]:
    state = processor.state
    if (controller := processor.controller) is None:
        age = now - state.last_transition_time if state.last_transition_time else 0.0
        if age > state.timeline.get_gap_timeout(STALL_TIMEOUT_SECONDS):
            yield create_issue(
                IssueKind.STALLED, f"no transition has come for {format_duration(age)}"
            )
        return
    tick = state.control.tick
    gap = state.control.gaps[-1] if state.control.gaps else None
    errors = {name: controller.inputs.get_error(name, now) for name in controller.binding.sensors}
    if tick and (messages := [f"{name} {error}" for name, error in errors.items() if error]):
        yield create_issue(
            IssueKind.BAD_INPUT, "nothing is learned while " + " and ".join(messages)
        )
    elif tick and gap and gap.end == tick.time and gap.reason != GapReason.DISCONNECTED:
        yield create_issue(
            IssueKind.SKIPPING, f"its last step was not learned: {describe_gap(gap)}"
        )
    for name, age in controller.inputs.find_overdue_inputs(now).items():
        text = (
            f"{name} has been silent for {format_duration(age)}, "
            f"and a rule still uses its last value"
        )
        yield create_issue(IssueKind.BAD_INPUT, f"{text}; set inputs.{name}.timeout")


def _detect_reward_drop(state: AgentState, now: float) -> Iterator[HealthIssue]:
    points = state.timeline.points[::-1]
    ages = now - points[:, timeline.END]
    if not len(points) or ages[0] > RECENT_WINDOW_SECONDS or ages[-1] < MIN_REFERENCE_AGE_SECONDS:
        return
    steps = points[:, timeline.STEPS]
    is_recent = (ages < RECENT_WINDOW_SECONDS) | (np.cumsum(steps) - steps < MIN_WINDOW_STEPS)
    ages -= ages[is_recent].max()
    is_reference = (ages > MIN_REFERENCE_AGE_SECONDS) & (ages < MAX_REFERENCE_AGE_SECONDS)
    sums = np.stack([points[is_recent].sum(axis=0), points[is_reference].sum(axis=0)])
    is_per_episode = state.policy_view.get_estimate().per_episode
    durations = sums[:, timeline.EPISODES if is_per_episode else timeline.DURATION]
    recent_rate, reference_rate = sums[:, timeline.REWARD] / np.where(durations, durations, np.nan)
    threshold = reference_rate - MAX_RELATIVE_DROP * abs(reference_rate)
    if steps[is_reference].sum() >= MIN_WINDOW_STEPS and recent_rate < threshold:
        message = f"it earns {recent_rate:.4g}, against {reference_rate:.4g} some hours ago"
        yield create_issue(IssueKind.EARNING_LESS, message)
