"""Writes this directory. It needs the source of commit 91e60e5 on PYTHONPATH, then that commit's
tests/, and then the tests/ of the commit that added this file."""

import gzip
import json
import lzma
import tempfile
from contextlib import closing
from pathlib import Path

import format_2
from bench import Bench
from rhostream.storage.opening import open_store

from rhostream.core.state import AgentState
from rhostream.settings.agents import agent_settings
from rhostream.storage import backups, files
from rhostream.storage.store import Row
from rhostream_agents.learner import Purpose

OUTPUT_DIRECTORY = Path(__file__).parent


def write_agent(store, name, settings):
    """Stores it as a kill leaves it: a snapshot with plans, and later entries in the log."""
    bench = Bench(AgentState(agent_settings(name, settings | {"seed": 0})))
    if name == "fleet":  # as if two plans had found `hour` exogenous, so the guard has covariates
        bench.state.agent._exogenous.extend([{1}, {1}])
    format_2.send_phase(bench, name, 0)
    for purpose in Purpose:
        bench.state.agent.plan_now(purpose)
    bench.snapshot()
    format_2.send_phase(bench, name, 1)
    store.replace(name, bench.stored, map(Row._make, bench.log))
    bench.crash()
    expected = {"opened": format_2.read_figures(bench)}
    format_2.send_phase(bench, name, 2)
    expected["later"] = format_2.read_figures(bench)
    if name in format_2.BACKUPS:
        path = backups.save(store, name, OUTPUT_DIRECTORY)
        with files.opened(path) as backup:
            restored = Bench(backup.state)
            restored.log, restored.now = list(backup.entries), backup.state.last_time
        expected["backup"] = format_2.read_figures(restored)
        (OUTPUT_DIRECTORY / f"{name}.snapshot.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
    return expected


with tempfile.TemporaryDirectory() as scratch, closing(open_store(scratch)) as store:
    expected = {name: write_agent(store, name, each) for name, each in format_2.AGENTS.items()}
    store.execute("VACUUM INTO ?", [f"{scratch}/copy"])
    content = Path(scratch, "copy").read_bytes()
(OUTPUT_DIRECTORY / "rhostream.db.xz").write_bytes(lzma.compress(content))
(OUTPUT_DIRECTORY / "expected.json.gz").write_bytes(
    gzip.compress(json.dumps(expected).encode(), mtime=0)
)
