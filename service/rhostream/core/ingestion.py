"""Message ingestion: decoding, validation and deduplication, giving log entries and replies."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rhostream import limits
from rhostream.controller.tick_controller import TICK_SOURCE, TickController
from rhostream.core.commits import Commit
from rhostream.core.deduplication import get_run_stream_name
from rhostream.core.device_steps import handle_step, has_baseline
from rhostream.core.events import EvictionEvent, LogEntry, SwitchEvent, TickEvent, TimeoutEvent
from rhostream.core.import_handler import handle_import
from rhostream.core.leases import LeaseAllocator
from rhostream.core.refusals import RefusalStatistics
from rhostream.core.run_checksums import compute_batch_checksums
from rhostream.core.state import AgentState
from rhostream.core.tick_actions import select_tick_action
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.protocol import imports, payloads
from rhostream.protocol.batches import Batch, read_batch
from rhostream.protocol.payloads import Message, is_msgpack
from rhostream.protocol.sensor_payloads import parse_sensor_payload
from rhostream.protocol.step_requests import read_id, read_step_request
from rhostream.protocol.topics import SWITCH, SWITCH_LEVEL, is_valid_level
from rhostream.protocol.transition_builder import TransitionBuilder
from rhostream.protocol.transitions import SequencePosition, read_position, read_transition
from rhostream.spaces.conversion import SpacesConverter
from rhostream_agents.notices import Notice
from rhostream_agents.safety.action_selection import ActionReason, Lease, Mode, get_effective_mode
from rhostream_agents.transitions import BY_LEARNER, State, Transitions

SWEEP_SECONDS = 10  # the interval between scans for sources that have timed out
KIND_CORRECTIONS = {"transition": "transitions", "steps": "step"}
TOPIC_KINDS = (*KIND_CORRECTIONS.values(), *KIND_CORRECTIONS, SWITCH)


class AckRequest(NamedTuple):
    use_msgpack: bool  # whether the source uses msgpack
    policy_version: int | None = None  # the source's policy version, if it requests an update
    stored_count: int = 0  # the source's new transitions in this commit
    echo: int | None = None
    is_lease_requested: bool = False
    offset: int | None = None  # the byte offset of the requested part of a large policy


class Reply(NamedTuple):
    kind: str  # the topic level before the source
    source: str
    payload: bytes
    qos: int


@dataclass
class CommitBatch:
    """The effects of one commit's messages. Nothing is learned or sent before the commit."""

    commit: Commit
    replies: list[Reply] = field(default_factory=list)
    acks: dict[tuple[str, str], AckRequest] = field(default_factory=dict)  # by source and run
    readings: list[State] = field(default_factory=list)  # to be checked against their ranges
    command: int | None = None  # the action for the output


class MessageProcessor:
    """Applies messages to an agent's state. Its counters are not stored, and restart at 0."""

    def __init__(self, state: AgentState) -> None:
        self.refusals = RefusalStatistics()
        self.duplicate_count = 0
        self.unjoined_count = 0
        self.out_of_range_counts: Counter[str] = Counter()  # by field name; "" if unknown
        self.controller: TickController | None = None
        self.leases = LeaseAllocator()
        self._next_sweep_time = 0.0
        self.set_state(state)

    def set_state(self, state: AgentState) -> None:
        self.state = state
        self._spaces = state.settings.spaces
        self._common_settings = state.settings.common
        self._builder = TransitionBuilder(self._spaces)
        previous = self.controller
        self.controller = (
            TickController(state.settings, state.control.tick) if state.settings.binding else None
        )
        if self.controller and previous:
            self.controller.inherit_state(previous)
        for name, source in state.sources.items():
            self.leases.set_lease(name, int(bool(source.device and source.device.has_lease)))

    def is_sweep_due(self, now: float) -> bool:
        # The upper bound handles a clock that was set back.
        return not 0 < self._next_sweep_time - now <= SWEEP_SECONDS

    def begin_batch(self, now: float) -> CommitBatch:
        """Start a batch, first expiring the pending actions and leases that have timed out."""
        batch = CommitBatch(Commit(self.state, now))
        if (covariates := self.state.agent.planning.propose_covariates()) is not None:
            batch.commit.notices.append(Notice(0, 0, [], covariates))
        if not self.is_sweep_due(now):
            return batch
        timeout = self._common_settings.step_timeout
        self._next_sweep_time = now + min(SWEEP_SECONDS, timeout or SWEEP_SECONDS)
        for name, source in self.state.sources.items():
            device = source.device
            if device and device.pending_action and device.is_overdue(now, timeout):
                self.unjoined_count += 1
                self.leases.set_lease(name, 0)
                row = self._builder.build_unrewarded(device.pending_action)
                batch.commit.add_event(TimeoutEvent(name, 1), [row])
        # Charge one forfeited step per expired lease: a leased step may have crashed its holder.
        for holder in self.leases.expire_leases(now):
            batch.commit.add_event(TimeoutEvent(holder, 0), forfeited_count=1)
        return batch

    def process_message(
        self, batch: CommitBatch, kind: str, source: str, raw_message: Message
    ) -> None:
        """Add a message or its refusal to the batch. `kind` is one of `TOPIC_KINDS`."""
        payload = raw_message.payload
        if raw_message.retained and kind == "step":
            return  # the device no longer waits for a response
        message = None
        try:
            if correction := KIND_CORRECTIONS.get(kind):
                raise Refusal(RefusalReason.BAD_TOPIC, f"topic: write {correction!r}, not {kind!r}")
            if raw_message.size > len(payload):
                raise payloads.build_size_refusal(raw_message.size, limits.MAX_BATCH_BYTES)
            if kind == SWITCH:
                self._process_switch(batch, source, raw_message)
                return
            is_registered = source in self.state.sources
            message = payloads.decode_payload(payload)
            if not is_registered:
                self._validate_new_source(source, batch.commit.time)
            if kind == "step":
                self._process_step(batch, source, message, raw_message)
            elif type(message) is dict and "batch" in message:
                self._process_batch(batch, source, message)
            elif type(message) is dict and imports.IMPORT_KEY in message:
                reply = handle_import(self.state, batch.commit, source, message)
                batch.replies.append(
                    Reply("ack", source, payloads.encode_payload(reply, use_msgpack=True), 0)
                )
            else:
                is_stale = raw_message.retained and is_registered
                self._process_transition(batch, source, message, payload, is_stale)
            if not is_registered:
                self._evict_source(batch.commit)
        except Refusal as refusal:
            use_msgpack = message is not None and is_msgpack(payload)
            self._record_refusal(batch, source, refusal, message, use_msgpack)

    def _record_refusal(
        self, batch: CommitBatch, source: str, refusal: Refusal, message: Any, use_msgpack: bool
    ) -> None:
        transition_count = self.state.agent.statistics.transition_count
        reply = self.refusals.record_refusal(refusal, source, batch.commit.time, transition_count)
        reply |= _get_message_identity(message)
        if is_valid_level(source):
            batch.replies.append(
                Reply("error", source, payloads.encode_payload(reply, use_msgpack), 0)
            )

    def finish_batch(self, batch: CommitBatch) -> LogEntry | None:
        """Return the entry to commit, or None if the batch has no events."""
        if batch.readings:
            self.out_of_range_counts += self._spaces.count_out_of_range(np.array(batch.readings))
        if not batch.commit.events:
            return None
        entry = batch.commit.build_entry()
        if batch.commit.row_count and self.state.timeline.is_point_due(entry.time):
            entry.rho = self.state.estimate_rho()
        return entry

    def _process_transition(
        self, batch: CommitBatch, source: str, message: Any, payload: bytes, is_stale: bool
    ) -> None:
        transition, position = read_transition(self._spaces, message)
        self._builder.build_transition(transition)
        # A broker redelivers a retained message at each subscription.
        is_redelivery = is_stale and not position
        is_new = not is_redelivery and batch.commit.add_rows(source, [transition], position)
        if position:
            batch.acks[source, position.run] = AckRequest(is_msgpack(payload))
        if not is_new:
            self.duplicate_count += 1
        elif self._spaces.has_ranges:
            batch.readings += transition.state, transition.next_state

    def _process_batch(self, batch: CommitBatch, source: str, message: dict[str, Any]) -> None:
        wire_batch = read_batch(message, self._spaces, self.state.find_spaces)
        run = wire_batch.run
        window = self.state.deduplicator.get_window(source, run)
        stored_count = 0
        # If an earlier batch was lost in transit, the source resends both.
        if wire_batch.predecessor_end_seq <= window.next_seq:
            rows = wire_batch.transitions
            seq = wire_batch.seq
            if checksums := compute_batch_checksums(rows, seq, window.checksums):
                self.state.deduplicator.verify_content(source, run, checksums)
            if wire_batch.spaces is not self._spaces and window.find_new_ranges(
                seq, seq + len(rows)
            ):
                rows = self._convert_to_current_spaces(wire_batch)
            if self._spaces.rules.reward:
                self._spaces.compute_rewards(rows, np.isnan(rows.reward))
            stored_count = batch.commit.add_batch(
                source, rows, SequencePosition(run, seq), wire_batch.forfeited_step_count, checksums
            )
            self.duplicate_count += len(rows) - stored_count
            if stored_count and self._spaces.has_ranges:
                counts = map(self._spaces.count_out_of_range, (rows.state, rows.next_state))
                self.out_of_range_counts += sum(
                    counts, Counter({"": wire_batch.clipped_reading_count})
                )
        requests = wire_batch.requests
        previous = batch.acks.get((source, run), AckRequest(use_msgpack=True))
        versions = requests.policy, requests.since, previous.policy_version
        batch.acks[source, run] = AckRequest(
            use_msgpack=True,
            policy_version=next((version for version in versions if version is not None), None),
            stored_count=previous.stored_count + stored_count,
            echo=requests.echo,
            is_lease_requested=previous.is_lease_requested or requests.policy is not None,
            offset=previous.offset if requests.offset is None else requests.offset,
        )

    def _convert_to_current_spaces(self, batch: Batch) -> Transitions:
        """Convert a batch that was in transit while the spaces changed."""
        converter = SpacesConverter(batch.spaces, self._spaces)
        transitions, is_valid = converter.convert_transitions(batch.transitions)
        if not is_valid.all():
            detail = "the batch is for earlier states or actions, and does not fit the new ones"
            raise Refusal(RefusalReason.SPACES_CHANGED, f"spaces: {detail}")
        return transitions

    def _process_step(
        self, batch: CommitBatch, source: str, message: Any, raw_message: Message
    ) -> None:
        request = read_step_request(self._spaces, message, self.state.agent.outliers.field_ranges)
        use_msgpack = is_msgpack(raw_message.payload)
        checksum = zlib.crc32(raw_message.payload)
        result = handle_step(self.state, self.leases, batch.commit, source, request, checksum)
        self.duplicate_count += result.is_duplicate
        self.unjoined_count += result.unjoined_count
        if error := request.fault or result.error:
            self._record_refusal(batch, source, error, message, use_msgpack)
        if self._spaces.has_ranges and not (result.is_duplicate or request.fault):
            batch.readings.append(request.state)
        response = result.response
        actions = self._spaces.actions
        action = None if response.action is None else actions.get_label(response.action)
        echo = {} if request.id is None else {"id": request.id}
        reply = {"action": action, "probability": response.probability} | echo
        payload = payloads.encode_payload(reply, use_msgpack)
        batch.replies.append(Reply("action", source, payload, 1 if raw_message.packet_id else 0))

    def _process_switch(self, batch: CommitBatch, level: str, raw_message: Message) -> None:
        value = str(parse_sensor_payload(raw_message.payload)).strip().casefold()
        if level != SWITCH_LEVEL:
            raise Refusal(RefusalReason.BAD_TOPIC, f"topic: must end in {SWITCH}/{SWITCH_LEVEL}")
        if value not in ("on", "off", "true", "false", "1", "0"):
            if not value:  # a retained message is being cleared
                return
            raise Refusal(
                RefusalReason.BAD_VALUE, f"{SWITCH}: {format_value(value)} is neither ON nor OFF"
            )
        is_suspended = value in ("off", "false", "0")
        # A retained ON is redelivered at each subscription, and must not undo a later OFF.
        is_actionable = is_suspended or not raw_message.retained
        if is_actionable and is_suspended != self.state.control.is_suspended:
            batch.commit.add_event(SwitchEvent(SWITCH, 0, is_suspended))

    def process_tick(self, batch: CommitBatch, due_time: float) -> None:
        controller = self.controller
        assert controller is not None
        observation = controller.read_inputs(due_time, batch.commit.time)
        outcome = controller.finish_step(observation)
        selection = select_tick_action(self.state, observation, self.leases)
        tick = controller.begin_step(observation, selection, outcome)
        record = tick.action_record
        rows = [outcome.transition] if outcome.transition else []
        batch.commit.add_event(
            TickEvent(TICK_SOURCE, len(rows), tick, outcome.reward_inputs, outcome.gap), rows
        )
        self.leases.set_lease(TICK_SOURCE, int(bool(record and record.flags & BY_LEARNER)))
        if observation.state and self._spaces.has_ranges:
            batch.readings.append(observation.state)
        batch.command = record.action if record and controller.binding.output else None

    def command_fallback(self, batch: CommitBatch) -> None:
        """Command the fallback action, before the service stops."""
        if self.controller and (
            tick := self.controller.switch_to_fallback(batch.commit.time, ActionReason.STOPPED)
        ):
            batch.commit.add_event(TickEvent(TICK_SOURCE, 0, tick, {}, None))
            batch.command = tick.action_record.action if tick.action_record else None

    def _validate_new_source(self, source: str, now: float) -> None:
        if not is_valid_level(source):
            requirement = f"one topic level of 1 to {limits.MAX_NAME_LENGTH} printable characters"
            raise Refusal(RefusalReason.BAD_TOPIC, f"source: the topic must end in {requirement}")
        limit = self._common_settings.max_sources
        sources = self.state.sources
        if len(sources) >= limit and sources.find_evictable(now) is None:
            detail = f"the agent has its limit of {limit:,} sources; raise max_sources"
            raise Refusal(RefusalReason.TOO_MANY_SOURCES, f"source: {detail}")

    def _evict_source(self, commit: Commit) -> None:
        sources = self.state.sources
        is_full = len(sources) > self._common_settings.max_sources
        if is_full and (oldest := sources.find_evictable(commit.time)) is not None:
            self.leases.remove_source(oldest)
            commit.add_event(EvictionEvent(oldest, 0))

    def build_ack(self, source: str, run: str) -> dict[str, Any]:
        window = self.state.deduplicator.get_window(source, run)
        missing = {"missing": window.missing_ranges} if window.missing_ranges else {}
        return {"run": run, "next": window.next_seq} | missing

    def renew_lease(self, source: str, run: str, stored_count: int, now: float) -> Lease | None:
        """Return a new lease for a guarded run, sized by the `stored_count` new transitions."""
        holder = get_run_stream_name(source, run)
        is_guarded = has_baseline(self.state, source)
        mode = get_effective_mode(self.state.agent.config.mode, is_guarded)
        if mode != Mode.GUARDED or (is_guarded and self.state.control.is_suspended):
            self.leases.set_lease(holder, 0)
            return None
        budget = self.state.agent.guard.lease
        step_count = self.leases.renew_lease(holder, budget.steps, stored_count, now)
        return Lease(step_count, budget.share)


def _get_message_identity(message: Any) -> dict[str, Any]:
    """Return the `id`, or `run` and `seq`, by which the sender identifies a refused message."""
    try:
        if type(message) is dict and "id" in message:
            return {"id": read_id(message)}
        position = read_position(message) if type(message) is dict else None
    except Refusal:
        return {}
    return {} if position is None else position._asdict()
