"""An agent's immutable status, for the metrics, the API, the page and the commands."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from rhostream.core.ingestion import MessageProcessor
from rhostream.core.refusals import RefusalRecord
from rhostream.core.state import AgentState
from rhostream.reporting.health import assess_health
from rhostream.reporting.health_issues import Health, WorkerFaults
from rhostream.reporting.wording import describe_action_reason, describe_actor, describe_gap
from rhostream_agents.policy_view import describe_estimate, get_rho_unit
from rhostream_agents.safety.action_selection import ActionReason, Mode, get_effective_mode
from rhostream_agents.safety.block_statistics import LEARNER

MAX_LISTED_SOURCES = 20
MAX_LISTED_ACTIONS = 50


class WorkerStatus(NamedTuple):
    """The part of the status that the agent's worker supplies."""

    problems: WorkerFaults = WorkerFaults()
    counted_since: float = 0.0  # the start time of the counters that a restart resets
    rate: float = 0.0  # transitions per second
    relearning: float | None = None  # progress from 0 to 1, or None if it is not running
    exploration: float | None = None
    policy_changes: int = 0
    waiting_messages: int = 0


@dataclass(frozen=True)
class Status:
    """An agent's summary in the API, whose keys are these fields and the fields of `running`."""

    name: str
    algorithm: str
    now: float  # the service's clock time
    health: Health
    diverged: bool
    transitions: int
    rho: float | None
    rho_unit: str
    rho_iterate: float | None
    rho_interval: tuple[float, float] | None
    rho_settled: bool | None
    verdict: str
    split: bool | None
    coverage: float | None
    changes: int | None
    td_error: float | None
    reward_rate: float | None
    cumulative_reward: float
    action_shares: dict[str, float]
    mode: Mode
    acting: str  # learner or baseline; for a bound agent also fallback, or nobody
    reason: str | None
    handed_back: bool
    inputs: list[dict[str, Any]]
    skipped: int
    gaps: list[dict[str, Any]]
    earnings: dict[str, float | None]  # the reward rate of each actor under recent conditions
    advantage: float | None
    advantage_interval: tuple[float, float] | None
    advantage_verdict: str | None
    cumulative_advantage: float | None
    learner_share: float | None
    guard_slack: float | None
    history: int
    last_transition: float | None
    duplicates: int
    out_of_range: int
    out_of_range_by_field: dict[str, int]
    unjoined: int
    unrewarded: int
    outliers: int
    last_outliers: list[dict[str, Any]]
    missing: int
    rejected: int
    rejected_by_reason: dict[str, int]
    refusals: list[RefusalRecord]
    active_sources: int
    sources: list[dict[str, Any]]
    running: WorkerStatus


def _describe_tick(state: AgentState) -> str:
    if (tick := state.control.tick) is None:
        return "it waits for its first tick"
    is_lagged = state.agent.guard.lag_detector.lagged_field is not None
    if tick.reason == ActionReason.BUDGET_EXHAUSTED and is_lagged:
        return str(state.policy_view.get_advantage().verdict)
    return describe_action_reason(tick.reason, tick.error_summary)


def build_status(processor: MessageProcessor, running: WorkerStatus, now: float) -> Status:
    state = processor.state
    agent = state.agent
    statistics = agent.statistics
    guard = agent.guard
    control = state.control
    spaces = state.settings.spaces
    actions = spaces.actions
    estimate = state.policy_view.get_estimate()
    active_sources = state.sources.get_active(now)
    recent_sources = list(islice(reversed(state.sources.items()), MAX_LISTED_SOURCES))
    # The default mode is guarded if all active sources are, or, with none, if the latest one was.
    is_latest_guarded = any(source.is_guarded for _, source in recent_sources[:1])
    is_guarded = all(s.is_guarded for s in active_sources) if active_sources else is_latest_guarded
    is_guarded |= spaces.rules.baseline is not None
    mode = get_effective_mode(agent.config.mode, is_guarded)
    latest_mode = get_effective_mode(agent.config.mode, is_guarded or is_latest_guarded)
    is_learner_acting = (
        guard.is_learner_acting if latest_mode == Mode.GUARDED else mode != Mode.SHADOW
    )
    actor = "learner" if is_learner_acting else "baseline"
    reason = None if latest_mode == mode else "its latest source is guarded, and others are not"
    if processor.controller:
        tick = control.tick if processor.controller.binding.output else None
        actor = describe_actor(tick.action_record if tick else None)
        reason = _describe_tick(state)
    elif control.is_suspended and guard.has_baseline:
        actor = "baseline"
        reason = describe_action_reason(ActionReason.HANDED_BACK)
    is_compared = mode == Mode.SHADOW or (
        guard.has_baseline and (is_guarded or mode == Mode.GUARDED)
    )
    advantage = state.policy_view.get_advantage()
    baseline_rate = guard.experiment.baseline_sums.reward_rate
    if baseline_rate is None and mode == Mode.SHADOW:
        baseline_rate = state.policy_view.get_reward_rate()
    learner_rate = (
        guard.experiment.arms[LEARNER].sums.reward_rate
        if is_compared
        else state.policy_view.get_reward_rate()
    )
    if is_compared and baseline_rate is not None and advantage.interval:
        # The learner's raw mean is confounded by when it acted, and omits carry-over effects.
        learner_rate = baseline_rate + (advantage.value or 0.0)
    action_shares = statistics.action_shares if actions.size <= MAX_LISTED_ACTIONS else []
    column_names = ["reward", "duration", *(f"state.{name}" for name in spaces.fields)]
    return Status(
        name=state.settings.name,
        algorithm=state.settings.algorithm,
        now=now,
        health=assess_health(processor, running.problems, advantage, now),
        diverged=agent.has_diverged,
        transitions=statistics.transition_count,
        rho=estimate.rho,
        rho_unit=get_rho_unit(estimate, statistics),
        rho_iterate=estimate.rho_iterate,
        rho_interval=estimate.interval,
        rho_settled=estimate.settled,
        verdict=describe_estimate(estimate),
        split=estimate.split,
        coverage=estimate.coverage(),
        changes=estimate.changes,
        td_error=estimate.td_error if statistics.transition_count else None,
        reward_rate=state.policy_view.get_reward_rate(),
        cumulative_reward=statistics.total_reward,
        action_shares={str(actions.get_label(i)): share for i, share in enumerate(action_shares)},
        mode=mode,
        acting=actor,
        reason=reason,
        handed_back=control.is_suspended,
        inputs=processor.controller.inputs.describe_sensors(now) if processor.controller else [],
        skipped=control.skipped_step_count,
        gaps=[
            {
                "start": gap.start,
                "end": gap.end,
                "steps": gap.step_count,
                "cause": describe_gap(gap),
            }
            for gap in reversed(control.gaps)
        ],
        earnings={"learner": learner_rate, "baseline": baseline_rate},
        advantage=advantage.value,
        advantage_interval=advantage.interval,
        advantage_verdict=advantage.verdict,
        cumulative_advantage=advantage.cumulative,
        learner_share=guard.lease.share * (not control.is_suspended)
        if guard.has_baseline and agent.config.loss_limit.is_enforced
        else None,
        guard_slack=guard.slack if mode == Mode.GUARDED else None,
        history=state.history.row_count - state.history.first_row,
        last_transition=state.last_transition_time,
        duplicates=processor.duplicate_count,
        out_of_range=processor.out_of_range_counts.total(),
        out_of_range_by_field={k: count for k, count in processor.out_of_range_counts.items() if k},
        unjoined=processor.unjoined_count,
        unrewarded=agent.missing_rewards.total_missing,
        outliers=agent.outliers.outlier_count,
        last_outliers=[
            {
                "of": column_names[outlier.column],
                "value": outlier.value,
                "transition": outlier.row_number,
            }
            for outlier in reversed(agent.outliers.quarantine)
        ],
        missing=state.missing_count,
        rejected=processor.refusals.counts.total(),
        rejected_by_reason=dict(processor.refusals.counts),
        refusals=processor.refusals.recent_records,
        active_sources=len(active_sources),
        sources=[
            {"name": n, "transitions": s.transition_count, "seen": s.last_seen_time}
            for n, s in recent_sources
        ],
        running=running,
    )
