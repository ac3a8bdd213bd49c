"""The API's descriptions of an agent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from rhostream.reporting.health_issues import IssueKind, create_issue, summarize_health
from rhostream.server.display_grid import compute_grid_in_chunks
from rhostream.server.step_priority import StepPriority
from rhostream.server.worker import Worker
from rhostream_agents.transitions import State

ENCODING_CHUNK_CELLS = 32_768


def encode_json(value: Any) -> bytes:
    """Encode `value`, which may hold NumPy arrays. NaN becomes null."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def build_summary(worker: Worker) -> dict[str, Any]:
    summary = dict(vars(worker.get_status()))
    summary |= summary.pop("running")._asdict()
    del summary["problems"]
    return summary | {
        "broker_connected": not worker.problems.broker,
        "store_failing": bool(worker.problems.store),
        "problem": worker.problem,
    }


def build_failure_summary(agent_name: str, cause: str) -> dict[str, Any]:
    """Return the summary of an agent that is set aside."""
    health = summarize_health([create_issue(IssueKind.SET_ASIDE, cause)])
    return {"name": agent_name, "problem": cause, "set_aside": True, "health": health}


async def encode_details(
    worker: Worker, priority: StepPriority, encode_report: Callable[[dict[str, Any]], bytes]
) -> bytes:
    """Return the JSON of the summary and the display grid, both from the same evaluation plan."""
    grid = await compute_grid_in_chunks(
        get_state=lambda: worker.state,
        get_plan_lock=lambda: worker.pipeline.plans.evaluation.adoption_lock,
        yield_control=priority.yield_to_steps,
    )
    spaces = worker.state.settings.spaces
    details = build_summary(worker)
    details |= {
        "spaces": spaces.to_settings(),
        "grid": spaces.describe_grid(worker.state.agent.problem),
    }
    if grid is None:
        return encode_report(details | {"values": None, "notes": {}, "policy": None, "unsure": []})
    notes = {str(row): note for row, note in grid.notes.items()}
    # The summary refers to live objects, so it is encoded before the next yield.
    header = encode_report(details | {"notes": notes, "unsure": grid.unsure_rows})
    value_parts = []
    action_parts = []
    chunk_rows = max(1, ENCODING_CHUNK_CELLS // spaces.actions.size)
    for start in range(0, len(grid.actions), chunk_rows):
        if start:
            await priority.yield_to_steps()
        values = np.ascontiguousarray(grid.values[start : start + chunk_rows])
        actions = grid.actions[start : start + chunk_rows].tolist()
        value_parts.append(encode_json(values)[1:-1])
        action_parts.append(encode_json([None if index < 0 else index for index in actions])[1:-1])
    arrays = b",".join(value_parts), b",".join(action_parts)
    return b'%s,"values":[%s],"policy":[%s]}' % (header.removesuffix(b"}"), *arrays)


def get_default_state(worker: Worker) -> State:
    """Return the latest state or, if that is unknown, the first state with a greedy action."""
    if (latest_state := worker.state.latest_state) is not None:
        return latest_state
    problem = worker.state.agent.problem
    center = problem.get_bin_centers(worker.sampler.tried_rows[:1])[0].tolist()
    return tuple(
        value // 1 if field.is_integer else value
        for field, value in zip(problem.fields, center, strict=True)
    )
