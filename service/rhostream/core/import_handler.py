"""Handling of `replay`'s messages: comparing a log with stored logs, and storing new steps."""

from typing import Any

import numpy as np

from rhostream.core.commits import Commit
from rhostream.core.events import ImportEvent
from rhostream.core.state import AgentState
from rhostream.errors import Refusal, RefusalReason
from rhostream.protocol import payloads
from rhostream.protocol.batches import read_batch
from rhostream.protocol.imports import (
    SOURCE_PREFIX,
    ImportQuery,
    ImportUpload,
    decode_inputs,
    read_import,
    select_inputs,
)
from rhostream_agents.transitions import FIRST, Transitions


def handle_import(
    state: AgentState, commit: Commit, source: str, message: dict[str, Any]
) -> dict[str, Any]:
    """Return the reply, which is to be sent after `commit`."""
    request = read_import(message)
    if isinstance(request, ImportQuery):
        segments = state.step_index.segments.get(request.log, [])
        return {
            "echo": request.echo,
            "overlaps": state.step_index.compare_logs(request.steps),
            "size": sum(len(segment.keys) for segment in segments),
            "runs": {
                run: state.deduplicator.get_window(SOURCE_PREFIX + run, run).next_seq
                for run in request.runs
            },
        }
    rows = _read_rows(state, request)
    is_new = ~state.step_index.find_stored(request.logs, request.steps)
    if new_count := int(is_new.sum()):
        rows.set_flag(np.append(False, ~is_new[:-1]), FIRST)
        steps = request.steps.select_rows(is_new)
        inputs = select_inputs(request.inputs, is_new)
        event = ImportEvent(source, new_count, request.logs[0], steps, inputs)
        commit.add_event(event, rows[is_new])
    return {"echo": request.echo, "stored": new_count, "last_is_new": bool(is_new[-1])}


def _read_rows(state: AgentState, upload: ImportUpload) -> Transitions:
    """Return the transitions of `upload`, with missing rewards from the agent's formula."""
    settings = state.settings
    spaces = state.settings.spaces
    message = payloads.decode_payload(upload.rows)
    if type(message) is not dict or "batch" not in message:
        raise Refusal(RefusalReason.MALFORMED, "import: rows is not a batch")
    if message.get("spaces") != spaces.fingerprint:
        problem = f"the running {settings.name!r} has other states or actions than --config"
        raise Refusal(RefusalReason.SPACES_CHANGED, problem)
    if upload.steps.times and upload.steps.step_seconds != settings.step_seconds:
        problem = f"the running {settings.name!r} has another `every` than --config"
        raise Refusal(RefusalReason.SPACES_CHANGED, problem)
    rows = read_batch(message, spaces, state.find_spaces).transitions
    if not 0 < len(rows) == len(upload.steps):
        raise Refusal(
            RefusalReason.MALFORMED, f"import: has {len(rows)} rows, {len(upload.steps)} ids"
        )
    lacks_reward = np.isnan(rows.reward)
    missing_inputs = spaces.rules.reward_input_names - upload.inputs.keys()
    if lacks_reward.any() and missing_inputs:
        problem = f"the formula of the running {settings.name!r} names {min(missing_inputs)!r}"
        raise Refusal(RefusalReason.MISSING_KEY, f"{problem}, which the log lacks")
    spaces.compute_rewards(rows, lacks_reward, decode_inputs(upload.inputs))
    return rows
