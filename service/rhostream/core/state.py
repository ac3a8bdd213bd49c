"""An agent's durable state, which is a function of its log alone.

An event is admitted before its commit, so that the next message is validated against it, and its
transitions are learned after. Replaying a log does both, and so reproduces the state exactly.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from rhostream import limits
from rhostream.controller.gaps import Gap
from rhostream.controller.tick_controller import Tick
from rhostream.core.deduplication import Deduplicator, DeduplicatorState
from rhostream.core.devices import DeviceState
from rhostream.core.events import (
    DeviceStepEvent,
    Event,
    EvictionEvent,
    ImportEvent,
    LogEntry,
    RhoEstimate,
    SwitchEvent,
    TickEvent,
    TimeoutEvent,
    TransitionsEvent,
)
from rhostream.core.history import History
from rhostream.core.refusals import LossWindow
from rhostream.core.sources import Source, SourceRegistry, StreamRegistry
from rhostream.core.step_index import StepIndex
from rhostream.core.timeline import PointSums, Timeline
from rhostream.settings.agents import AgentSettings
from rhostream.spaces.spaces import Spaces
from rhostream_agents.agent import Agent, StoredAgent
from rhostream_agents.policy_view import PolicyView
from rhostream_agents.reward_statistics import RewardStatistics
from rhostream_agents.safety.action_selection import Mode
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import ACTOR, BY_LEARNER, EPISODE_END, State, Transitions

MAX_GAPS = 20


class ControlState(Schema):
    """The state of the tick controller, and of the switch between learner and baseline."""

    tick: Tick | None
    skipped_step_count: int = msgspec.field(name="skipped")  # steps that were not learned
    gaps: list[Gap]  # the most recent MAX_GAPS
    is_suspended: bool = msgspec.field(name="handed_back")

    def add_gap(self, gap: Gap) -> None:
        self.skipped_step_count += gap.step_count
        if self.gaps and (last := self.gaps[-1]).is_continued_by(gap):
            gap = copy.replace(gap, start=last.start, step_count=last.step_count + gap.step_count)
            self.gaps = self.gaps[:-1]
        self.gaps = [*self.gaps[1 - MAX_GAPS :], gap]


class Snapshot(Schema):
    settings: dict[str, Any]
    agent: StoredAgent
    sources: dict[str, Source]
    deduplicator: DeduplicatorState = msgspec.field(name="runs")
    streams: StreamRegistry
    history: History
    missing_count: int = msgspec.field(name="missing")
    last_transition_time: float | None = msgspec.field(name="last_time")
    control: ControlState
    loss_window: LossWindow = msgspec.field(name="lost")
    timeline: Timeline
    latest_state: State | None
    step_index: StepIndex = msgspec.field(default_factory=StepIndex.create_empty)


class StreamAssignment(NamedTuple):
    """The stream that an event's transitions belong to."""

    stream: int = 0
    is_first: bool = False  # the transitions do not continue the stream's last transition
    ended_streams: Sequence[int] = ()


class AgentState:
    def __init__(self, settings: AgentSettings, snapshot: Snapshot | None = None) -> None:
        """Take ownership of `snapshot`, whose learned state must be compatible with `settings`."""
        self.settings = settings
        self.agent = Agent(settings.config)
        self.policy_view = PolicyView(self.agent)
        if snapshot:
            self.agent.load_state(snapshot.agent)
        self.sources = SourceRegistry(snapshot.sources if snapshot else {})
        self.deduplicator = Deduplicator(
            snapshot.deduplicator if snapshot else DeduplicatorState({}, [], [])
        )
        self.streams = snapshot.streams if snapshot else StreamRegistry({}, [])
        self.history = snapshot.history if snapshot else History.create_empty()
        self.missing_count = snapshot.missing_count if snapshot else 0
        self.last_transition_time = snapshot.last_transition_time if snapshot else None
        self.control = snapshot.control if snapshot else ControlState(None, 0, [], False)
        self.loss_window = snapshot.loss_window if snapshot else LossWindow()
        self.timeline = snapshot.timeline if snapshot else Timeline.create_empty()
        self.latest_state = snapshot.latest_state if snapshot else None
        self.step_index = snapshot.step_index if snapshot else StepIndex.create_empty()
        self.history.begin_epoch(settings.spaces, settings.step_seconds)
        self.history.trim_rows(settings.common.history)
        self._spaces_cache = {settings.spaces.fingerprint: settings.spaces}

    def create_snapshot(self) -> Snapshot:
        """Return a shallow snapshot. Every admitted event must already have been learned."""
        return Snapshot(
            settings=self.settings.values,
            agent=self.agent.get_state(),
            sources=dict(self.sources),
            deduplicator=self.deduplicator.get_state(),
            streams=self.streams,
            history=self.history,
            missing_count=self.missing_count,
            last_transition_time=self.last_transition_time,
            control=self.control,
            loss_window=self.loss_window,
            timeline=self.timeline,
            latest_state=self.latest_state,
            step_index=self.step_index,
        )

    def find_spaces(self, fingerprint: Any) -> Spaces | None:
        """Return the current or former spaces that have `fingerprint`."""
        for epoch in self.history.epochs:
            if epoch.fingerprint == fingerprint:
                if epoch.fingerprint not in self._spaces_cache:
                    self._spaces_cache[epoch.fingerprint] = Spaces(epoch.spaces)
                return self._spaces_cache[epoch.fingerprint]
        return None

    def admit_event(self, event: Event, time: float) -> StreamAssignment:
        name = event.source
        match event:
            case TransitionsEvent():
                source = self._record_activity(name, event.rewarded_count, time)
                if event.is_guarded is not None:
                    source.is_guarded = event.is_guarded
                if event.run is not None:
                    return self._advance_run(event, event.run, time)
            case DeviceStepEvent():
                source = self._record_activity(name, event.rewarded_count, time)
                source.device = DeviceState.from_event(event, time, previous=source.device)
                source.is_guarded |= bool(event.actor_flags)
                self.agent.guard.has_baseline |= source.is_guarded
            case TimeoutEvent():
                if not event.row_count:
                    return StreamAssignment()
                if device := self.sources[name].device:
                    device.is_expired = True
            case TickEvent():
                source = self._record_activity(name, event.row_count, time)
                self.control.tick = event.tick
                source.is_guarded = self.settings.spaces.rules.baseline is not None
                self.agent.guard.has_baseline |= source.is_guarded
                if event.tick.action_record and event.tick.action_record.state:
                    self.latest_state = event.tick.action_record.state
                if event.gap:
                    self.control.add_gap(event.gap)
                self.step_index.add_tick(event, self.settings.step_seconds or 0.0)
            case ImportEvent():
                self._record_activity(name, event.row_count, time)
                self.step_index.add_steps(event.log, event.steps)
            case SwitchEvent():
                self.control.is_suspended = event.is_suspended
                self.agent.revision += 1  # the published policy includes the switch
            case EvictionEvent():
                del self.sources[name]
                stream_names = self.deduplicator.remove_source(name)
                return StreamAssignment(ended_streams=self.streams.remove_streams(stream_names))
        return self._assign_stream(name) if event.row_count else StreamAssignment()

    def _advance_run(self, event: TransitionsEvent, run: str, time: float) -> StreamAssignment:
        is_late = event.seq < self.deduplicator.get_window(event.source, run).next_seq
        late_count = event.row_count if is_late else 0
        update = self.deduplicator.record_transitions(
            event.source, run, event.seq, event.row_count, event.checksums
        )
        self.missing_count = min(self.missing_count + update.skipped_count, limits.MAX_COUNT)
        if update.skipped_count or late_count:
            self.loss_window.add_losses(
                update.skipped_count - late_count, time, self.agent.statistics.transition_count
            )
        stream, is_first, _ = self._assign_stream(update.stream)
        ended_streams = (
            self.streams.remove_streams(update.ended_streams) if update.ended_streams else ()
        )
        return StreamAssignment(stream, is_first or update.is_discontinuous, ended_streams)

    def _record_activity(self, name: str, transition_count: int, time: float) -> Source:
        source = self.sources.record_activity(name, time)
        if transition_count:
            source.transition_count += transition_count
            self.last_transition_time = time
        return source

    def _assign_stream(self, name: str) -> StreamAssignment:
        if (index := self.streams.indices.get(name)) is None:
            return StreamAssignment(self.streams.add_stream(name), is_first=True)
        return StreamAssignment(index)

    def learn_in_slices(
        self, entry: LogEntry, slice_rows: int = limits.MAX_BATCH_ROWS
    ) -> Iterator[None]:
        """Learn `entry`, yielding every `slice_rows` transitions so that the agent can be read."""
        transitions = entry.transitions
        row_count = len(transitions)
        previous_statistics = copy.copy(self.agent.statistics)
        if entry.rho is not None:
            self.timeline.begin_point(entry.time, entry.rho, self.get_cumulative_advantage())
        start = 0
        for notice in [*entry.notices, None]:
            stop = row_count if notice is None else notice.row
            while start < stop:
                end = min(stop, start + slice_rows)
                rows = transitions if end - start == row_count else transitions[start:end]
                self.agent.apply_transitions(rows, entry.is_frozen)
                if (start := end) < row_count:
                    yield
            if notice is not None:
                self.agent.apply_notice(notice)
        self.history.add_entry(entry, self.settings.common.history)
        if row_count and self.timeline.open_point:  # a service's first entry opens the timeline
            self._update_timeline(entry.time, transitions, previous_statistics)

    def _update_timeline(self, time: float, rows: Transitions, previous: RewardStatistics) -> None:
        advantage = math.nan
        if rows.has_flag(ACTOR) and self.agent.config.mode not in (Mode.LIVE, Mode.FROZEN):
            learner_step_count = len(rows.find_flagged_rows(BY_LEARNER))
            advantage = learner_step_count * self.agent.guard.experiment.step_gain
        current = self.agent.statistics
        sums = PointSums(
            steps=current.transition_count - previous.transition_count,
            reward=current.total_reward - previous.total_reward,
            duration=current.total_time - previous.total_time,
            episodes=len(rows.find_flagged_rows(EPISODE_END)),
            advantage=advantage,
        )
        self.timeline.add_sums(time, sums)
        if self.settings.binding is None:  # otherwise a tick has recorded a later state
            self.latest_state = tuple(rows.state[-1].tolist())

    def estimate_rho(self) -> RhoEstimate:
        estimate = self.policy_view.get_estimate()
        low, high = estimate.interval or (math.nan, math.nan)
        return RhoEstimate(
            math.nan if estimate.rho is None else float(estimate.rho), float(low), float(high)
        )

    def get_cumulative_advantage(self) -> float:
        """Return the cumulative advantage over the baseline, or NaN without a baseline."""
        return float(self.agent.guard.reported_gain) if self.agent.guard.has_baseline else math.nan

    def learn_entry(self, entry: LogEntry) -> None:
        for _ in self.learn_in_slices(entry):
            pass

    def replay_entry(self, entry: LogEntry) -> None:
        for event in entry.events:
            self.admit_event(event, entry.time)
        self.learn_entry(entry)
