"""A harness that drives an agent's core directly, without a socket or a store."""

import json

import msgpack
import numpy as np

from rhostream.core.ingestion import MessageProcessor
from rhostream.core.relearning import (
    RelearningJob,
    apply_settings,
    needs_relearning,
    validate_relearning,
)
from rhostream.core.state import AgentState
from rhostream.protocol.batches import pack_batch, to_wire_columns
from rhostream.protocol.payloads import Message
from rhostream.reporting.records import iter_record_chunks
from rhostream.settings.agents import parse_agent_settings
from rhostream.storage.encoding import SnapshotParts, pack_entry, unpack_entry
from rhostream.storage.recovery import recover_from_rows
from rhostream.storage.store import Row
from rhostream_agents.learner import PlanType
from rhostream_agents.transitions import Transitions


def make_transitions(states, actions, rewards, next_states, **columns):
    """Return transitions for a state with one field."""
    state, next_state = (np.array(column)[:, None] for column in (states, next_states))
    return Transitions.from_columns(
        state=state, action=actions, reward=rewards, next_state=next_state, **columns
    )


class AgentHarness:
    def __init__(self, state=None, /, **settings):
        self._initial_settings = {"algorithm": "r-learning", "states": 4, "actions": 2} | settings
        self.processor = MessageProcessor(state or AgentState(self._build_settings()))
        self.now = 0.0
        self.log = []
        self.write_snapshot()

    def _build_settings(self, **changes):
        table = self._initial_settings | changes
        return parse_agent_settings("a", {k: v for k, v in table.items() if v is not None})

    @property
    def state(self):
        return self.processor.state

    @property
    def spaces(self):
        return self.state.settings.spaces

    @property
    def agent(self):
        """The agent, with an up-to-date evaluation plan."""
        self.state.agent.planning.update_plan(PlanType.EVALUATION)
        return self.state.agent

    @property
    def values(self):
        return self.agent.learner.values().values

    def send_messages(self, *messages, source="s", kind="transitions"):
        """Process `messages` in one commit, and return the decoded replies."""
        if kind == "step":
            self._plan_if_due()
        batch = self.processor.begin_batch(self.now)
        for message in messages:
            payload = message if isinstance(message, bytes) else json.dumps(message).encode()
            self.processor.process_message(
                batch, kind, source, Message("", payload, len(payload), 0, False)
            )
        self._commit_batch(batch)
        return [
            (json.loads if reply.payload.startswith(b"{") else msgpack.unpackb)(reply.payload)
            for reply in batch.replies
        ]

    def publish_reading(self, topic, content, retained=False):
        payload = content.encode() if isinstance(content, str) else json.dumps(content).encode()
        self.processor.controller.receive_message(topic, payload, self.now, retained)

    def run_tick(self, skipped_count=0):
        """Miss `skipped_count` ticks, run the next, and return its command or None."""
        controller = self.processor.controller
        due_time = controller.get_latest_tick_time(self.now) + controller.binding.step_seconds * (
            1 + skipped_count
        )
        self.now = due_time + controller.read_delay
        self._plan_if_due()
        self.processor.process_tick(batch := self.processor.begin_batch(self.now), due_time)
        self._commit_batch(batch)
        return None if batch.command is None else self.spaces.actions.get_label(batch.command)

    def _plan_if_due(self):
        if self.state.agent.planning.get_steps_until_due(PlanType.BEHAVIOR) <= 0:
            self.state.agent.planning.update_plan(PlanType.BEHAVIOR)

    def _commit_batch(self, batch):
        if entry := self.processor.finish_batch(batch):
            self.log.append(Row(self.state.history.position + 1, pack_entry(entry)))
            self.state.learn_entry(entry)

    def encode_batch(self, transitions, seq=0, after=0, run="r"):
        columns = to_wire_columns(self.spaces, transitions)
        return pack_batch(self.spaces, columns, run=run, seq=seq, after=after)

    def serialize_state(self):
        return list(SnapshotParts(self.state.create_snapshot()))

    def write_snapshot(self):
        history = self.state.history
        history.drop_empty_entries()
        self.snapshot_parts = self.serialize_state()
        retained_rows = self._read_rows_after(history.start.position)
        self.log = [row for row in retained_rows if row.position <= history.position]

    def _read_rows_after(self, position):
        return (row for row in self.log if row.position > position)

    def _read_entries(self):
        return [
            unpack_entry(row.data)
            for row in self._read_rows_after(self.state.history.start.position)
        ]

    def read_history(self):
        return [
            row
            for chunk in iter_record_chunks(self._read_entries(), self.state.history)
            for row in chunk
        ]

    def change_settings(self, **changes):
        """Apply `changes` to the initial settings, as a restart or SIGHUP does."""
        settings = self._build_settings(**changes)
        state = self.state
        if needs_relearning(state.settings, settings):
            validate_relearning(state.settings, state.history, settings, self._read_entries)
            job = RelearningJob(state.history, settings)
            for entry in self._read_entries():
                job.learn_entry(entry)
            self.processor = MessageProcessor(job.build_state(state))
        else:
            self.processor = MessageProcessor(apply_settings(state, settings))
        self.write_snapshot()

    def simulate_crash(self):
        parts = (Row(*part) for part in enumerate(self.snapshot_parts))
        self.processor = MessageProcessor(
            recover_from_rows("a", parts, self._read_rows_after).state
        )
