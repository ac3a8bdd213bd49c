"""Writes this folder. It needs rhostream 0.1.0 (commit 4e19ee7) installed, and this tests/ on
PYTHONPATH."""

import gzip
import json
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import scenarios
from rhostream.server.intake import Group, Intake
from rhostream.server.ledger import Ledger
from rhostream.server.packing import pack
from rhostream.server.store.base import Write
from rhostream.server.store.opening import open_store
from rhostream.transport.framing import Message

from rhostream.server import backups
from rhostream.settings import agent_settings

FOLDER = Path(__file__).parent


def send(intake, commits):
    """Returns the log entries."""
    entries = []
    for source, kind, payloads in commits:
        group = Group(1.0)
        for payload in payloads:
            intake.take(group, kind, source, Message("", payload, len(payload), 0, False))
        entries.append(pack((group.time, group.records)))
        list(intake.ledger.learn(group.lessons))
    assert not intake.refusals.counts
    return entries


def facts(ledger):
    agent, learner, guard = ledger.agent, ledger.agent.learner, ledger.agent.guard
    numbers = {
        "counts": [agent.tally.count, ledger.missing, *agent.tally.actions],
        "by source": [source.transitions for _, source in sorted(ledger.sources.items())],
        "earned": [agent.tally.reward, agent.tally.reward_rate],
        "rho": [learner.rho, learner.rho_iterate, agent.settled, agent.diverged, learner.td_error],
        "values": learner.values,
        "preferences": learner.preferences,
        "guard": [guard.engaged, guard.slack, guard.stretch, guard.owed, guard.charge, guard.worst],
        "actors": [guard.learner.mean, guard.baseline.mean, guard.baseline_of_late.mean],
    }
    return {key: np.array(value, float).ravel().tolist() for key, value in numbers.items()}


def write(store):
    """Each agent as a kill leaves it in the store, and as a clean stop or a backup does."""
    expected = {}
    for name, settings in scenarios.AGENTS.items():
        intake = Intake(Ledger(agent_settings(name, settings)))
        send(intake, scenarios.before_the_snapshot(name))
        store.write([Write(name, 7, intake.ledger.snapshot(), is_snapshot=True)])
        entries = send(intake, scenarios.after_the_snapshot(name))
        store.write([Write(name, n, entry) for n, entry in enumerate(entries, 8)])
        store.write([Write(f"{name}.stopped", 11, intake.ledger.snapshot(), is_snapshot=True)])
        opened = facts(intake.ledger)
        send(intake, scenarios.after_the_upgrade(name))
        expected[name] = {"opened": opened, "later": facts(intake.ledger)}
    backups.save(store, "guarded", FOLDER).rename(FOLDER / "guarded.snapshot")
    return expected


with tempfile.TemporaryDirectory() as scratch, closing(open_store(scratch)) as store:
    expected = json.dumps(write(store)).encode()
    store.execute("VACUUM INTO ?", [f"{scratch}/copy"])
    content = Path(scratch, "copy").read_bytes()
(FOLDER / "rhostream.db.gz").write_bytes(gzip.compress(content, mtime=0))
(FOLDER / "expected.json.gz").write_bytes(gzip.compress(expected, mtime=0))
