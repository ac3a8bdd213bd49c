"""Migration of an agent to new settings, directly or by relearning from its history."""

import copy
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

import msgspec
import numpy as np

from rhostream.core.devices import DeviceState
from rhostream.core.events import Event, ImportEvent, LogEntry, TickEvent
from rhostream.core.history import History
from rhostream.core.reward_recomputation import recompute_rewards
from rhostream.core.state import AgentState
from rhostream.core.step_index import StepIndex
from rhostream.errors import RhostreamError, SettingsError, format_value
from rhostream.protocol.imports import select_inputs
from rhostream.settings.agents import AgentSettings, CommonSettings, parse_agent_settings
from rhostream.settings.binding import BindingSettings
from rhostream.spaces.conversion import SpacesConverter
from rhostream.spaces.spaces import Spaces
from rhostream_agents.agent import Agent
from rhostream_agents.safety.lag_detector import LagDetector
from rhostream_agents.settings import get_fields_by_key
from rhostream_agents.transitions import BINNED, NO_ACTION, Array, Transitions

_format_loss = "it would lose {:,} transitions that {}".format


class DataLossError(RhostreamError):
    """Relearning with the new settings would lose transitions."""


def needs_relearning(old: AgentSettings, new: AgentSettings) -> bool:
    return old.learning_signature != new.learning_signature or _is_step_changed(
        old.step_seconds, new.step_seconds
    )


def _is_step_changed(old_seconds: float | None, new_seconds: float | None) -> bool:
    return None not in (old_seconds, new_seconds) and old_seconds != new_seconds


def apply_settings(old: AgentState, settings: AgentSettings) -> AgentState:
    """Apply `settings` that need no relearning. The result takes ownership of the arrays."""
    new = AgentState(settings, old.create_snapshot())
    if old.settings.values != settings.values:
        new.agent.divergence.has_diverged = False  # new settings may fix a divergence
    return new


def get_interim_settings(old: AgentSettings, new: AgentSettings) -> AgentSettings:
    """Return the settings to use during relearning: a new mode or limit applies immediately."""
    if not needs_relearning(old, new):
        return new
    binding_keys = set(get_fields_by_key(BindingSettings))
    if _is_step_changed(old.step_seconds, new.step_seconds):
        binding_keys.remove("every")
    base_keys = {*get_fields_by_key(CommonSettings), "reward_range"}
    rule_keys = base_keys | {"baseline", "allow"}
    # Some new values may be invalid for the old spaces, so try successively fewer keys.
    for keys in (rule_keys | binding_keys, rule_keys, base_keys, base_keys - {"fallback"}):
        values = {key: value for key, value in old.values.items() if key not in keys}
        values |= {key: value for key, value in new.values.items() if key in keys}
        values["history"] = max(old.common.history, new.common.history)
        with suppress(SettingsError):
            return parse_agent_settings(old.name, values)
    return old


def _create_converters(history: History, spaces: Spaces) -> dict[int, SpacesConverter]:
    return {
        epoch.fingerprint: SpacesConverter(Spaces(epoch.spaces), spaces) for epoch in history.epochs
    }


def _get_retained_rows(entry: LogEntry, first_row: int) -> Transitions:
    trimmed_count = first_row - entry.first_row
    return entry.transitions[trimmed_count:] if trimmed_count > 0 else entry.transitions


def validate_relearning(
    old: AgentSettings,
    history: History,
    new: AgentSettings,
    read_log: Callable[[], Iterable[LogEntry]],
) -> None:
    """Raise `DataLossError` if transitions would be lost, unless `accept_loss` accepts that."""
    _reject_losses(old, new, _find_losses(history, new, read_log))


def _compute_loss_token(old: AgentSettings, new: AgentSettings) -> str:
    is_changed = _is_step_changed(old.step_seconds, new.step_seconds)
    step_lengths = [old.step_seconds, new.step_seconds] if is_changed else []
    change = json.dumps([old.learning_signature, new.learning_signature, *step_lengths])
    return f"{zlib.crc32(change.encode()):08x}"


def _reject_losses(old: AgentSettings, new: AgentSettings, losses: Iterable[str]) -> None:
    token = _compute_loss_token(old, new)
    if new.common.accept_loss != token and (summary := "; and ".join(losses)):
        difference = _describe_difference(old, new)
        raise DataLossError(
            f"agent {new.name!r} must relearn from its history, because {difference}. "
            f"But {summary}. Nothing was changed. To relearn from the rest, add "
            f'accept_loss = "{token}" to its settings. Or put the old settings back, or '
            f"start afresh with `rhostream snapshot reset {new.name}`. A copy is kept either way."
        )


def _find_losses(
    history: History, new: AgentSettings, read_log: Callable[[], Iterable[LogEntry]]
) -> Iterator[str]:
    if history.unlogged_count:
        yield _format_loss(history.unlogged_count, "were learned before rhostream kept a history")
    if history.first_row:
        yield _format_loss(history.first_row, "have been trimmed from the history")
    converters = _create_converters(history, new.spaces)
    needs_scan = history.binned_end_row > history.first_row
    for epoch, row_count in history.get_retained_epochs():
        if _is_step_changed(epoch.step_seconds, new.step_seconds):
            yield _format_loss(row_count, f"are steps of {epoch.step_seconds:g} s")
        elif missing_fields := converters[epoch.fingerprint].missing_fields:
            yield _format_loss(row_count, f"lack the field {', '.join(map(repr, missing_fields))}")
        else:
            needs_scan |= not converters[epoch.fingerprint].is_lossless
    invalid_count = 0
    binned_count = 0
    for entry in read_log() if needs_scan else ():
        converter = converters.get(entry.spaces_fingerprint)
        if converter and not converter.missing_fields:
            retained_rows = _get_retained_rows(entry, history.first_row)
            transitions, is_valid = converter.convert_transitions(retained_rows)
            invalid_count += len(is_valid) - int(np.count_nonzero(is_valid))
            if not converter.has_same_bins:
                binned_count += len(transitions[is_valid].find_flagged_rows(BINNED))
    if invalid_count:
        yield _format_loss(invalid_count, "have a value or an action that is no longer declared")
    if binned_count:
        yield f"{binned_count:,} transitions were sent as bin numbers, which decode to bin centers"


def _describe_difference(old: AgentSettings, new: AgentSettings) -> str:
    def get_learning_settings(settings: AgentSettings) -> dict[str, object]:
        fields, actions, tilings = settings.spaces.get_encoding_settings()
        return {
            "algorithm": settings.algorithm,
            "the state's fields": [name for name, _ in fields],
            **{f"state.{name}": field for name, field in fields},
            "actions": actions,
            "tilings": tilings,
            "discount": getattr(settings.config.settings, "discount", None),
            "the formula": settings.reward_formula,
            "every": settings.values.get("every"),
        }

    before = get_learning_settings(old)
    after = get_learning_settings(new)
    key = next((key for key in before if repr(before[key]) != repr(after.get(key))), "actions")
    return f"{key} changed from {format_value(before[key])} to {format_value(after.get(key))}"


class RelearningJob:
    """A new agent that learns the history in order, while the old agent keeps serving."""

    def __init__(self, history: History, settings: AgentSettings) -> None:
        self._settings = settings
        self._converters = _create_converters(history, settings.spaces)
        self._first_retained_row = history.first_row
        self._history = history
        self.agent = Agent(settings.config)
        # The index is rebuilt, so that a dropped step can be imported again.
        self._step_index = StepIndex.create_empty()
        self.position = history.start.position  # the last learned entry's position
        self.first_row = self.row_count = history.start.row_count
        self._invalid_count = 0

    def learn_entry(self, entry: LogEntry) -> None:
        self.position += 1
        self.row_count += len(entry.transitions)
        if not len(retained_rows := _get_retained_rows(entry, self._first_retained_row)):
            return
        converter = self._converters[entry.spaces_fingerprint]
        transitions, is_valid = converter.convert_transitions(retained_rows)
        epoch = self._history.find_epoch(self.row_count - 1)
        is_valid &= not _is_step_changed(epoch.step_seconds, self._settings.step_seconds)
        events = list(_slice_events(entry, len(retained_rows)))
        if self._settings.reward_formula:
            recompute_rewards(self._settings.spaces, epoch, events, transitions, is_valid)
        self._invalid_count += len(is_valid) - int(np.count_nonzero(is_valid))
        for event, rows in events:
            self._index_steps(event, is_valid[rows], epoch.step_seconds)
        bounds = [0, *(np.flatnonzero(np.diff(is_valid)) + 1).tolist(), len(is_valid)]
        for start, end in pairwise(bounds):
            if is_valid[start]:
                self.agent.apply_transitions(transitions[start:end], entry.is_frozen)
            else:
                for stream in np.unique(transitions.stream[start:end]).tolist():
                    self.agent.break_stream(stream)

    def _index_steps(self, event: Event, is_valid: Array, step_seconds: float | None) -> None:
        """Index the steps, and clear `is_valid` for a reimport whose first copy is now valid."""
        if isinstance(event, TickEvent) and step_seconds and is_valid.all():
            self._step_index.add_tick(event, step_seconds)
        elif isinstance(event, ImportEvent):
            is_valid &= ~self._step_index.find_stored([event.log], event.steps)
            self._step_index.add_steps(event.log, event.steps.select_rows(is_valid))

    def build_state(self, old: AgentState) -> AgentState:
        """Return the new state once `old`'s log is learned. Statistics of real outcomes persist."""
        if self._invalid_count:
            detail = "came meanwhile and do not fit, or lack an input"
            loss = _format_loss(self._invalid_count, detail)
            _reject_losses(old.settings, self._settings, [loss])
        snapshot = old.create_snapshot()
        spaces = self._settings.spaces
        converter = SpacesConverter(old.settings.spaces, spaces)
        statistics = snapshot.agent.statistics
        statistics.remap_actions(converter.action_mapping, spaces.actions.size)
        guard = copy.copy(old.agent.guard)
        guard.restart_experiment(len(spaces.fields), guard.experiment.is_episodic)
        guard.lag_detector = LagDetector()  # the new fields may reveal the hidden state
        snapshot.agent = msgspec.structs.replace(
            self.agent.get_state(), statistics=statistics, guard=guard
        )
        snapshot.step_index = self._step_index
        if spaces.fingerprint != old.settings.spaces.fingerprint:
            snapshot.latest_state = None
            old.deduplicator.clear_checksums()
        for name, source in snapshot.sources.items():
            is_converted = source.device is None or _convert_device(source.device, converter)
            if not is_converted and name in snapshot.streams.indices:
                snapshot.agent.broken_streams.append(snapshot.streams.indices[name])
        return AgentState(self._settings, snapshot)


def _slice_events(entry: LogEntry, row_count: int) -> Iterator[tuple[Event, slice]]:
    """Yield each event within the entry's last `row_count` rows, and its slice of them."""
    end = row_count - len(entry.transitions)
    for event in entry.events:
        start, end = end, end + event.row_count
        if end > 0 and event.row_count:
            if start < 0 and isinstance(event, ImportEvent):
                rows = slice(-start, None)
                steps = event.steps.select_rows(rows)
                inputs = select_inputs(event.inputs, rows)
                event = ImportEvent(event.source, end, event.log, steps, inputs)
            yield event, slice(max(start, 0), end)


def _convert_device(device: DeviceState, converter: SpacesConverter) -> bool:
    """Convert `device` in place. Return False if its pending step is incompatible and dropped."""
    for response in device.cached_responses:
        if response.action is not None:
            response.action = converter.action_mapping.item(response.action)
    device.cached_responses = tuple(r for r in device.cached_responses if r.action != NO_ACTION)
    if device.action_record is None:
        return True
    device.action_record = converter.convert_action_record(device.action_record)
    return device.action_record is not None
