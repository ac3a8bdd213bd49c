"""Writes agents.msgpack.xz. It needs rhostream 0.1.0 (commit 4e19ee7) on PYTHONPATH.

For each agent it stores a snapshot, a random log with every kind of record, and the snapshot that
the release took after replaying that log.
"""

import lzma
from pathlib import Path
from random import Random

import msgpack
from rhostream.server.ledger import FORGET, STEPS, TURN, Ledger
from rhostream.server.packing import pack
from rhostream_agents.steps import BY_BASELINE, BY_LEARNER, NO_ACTION, Batch

from rhostream.settings import agent_settings

FIELDS = {"door": ["a", "b"], "level": {"min": 0, "max": 1, "bins": 3}, "n": {"min": 2, "max": 4}}
TABLE = {"state": FIELDS, "actions": 3}
TILES = {"state": {"x": {"min": -1.3, "max": 5.1, "tiles": 3}, **FIELDS}, "actions": 3}
R_LEARNING = {"algorithm": "r-learning", **TABLE}
SCHEDULES = {"step_size": {"start": 0.5, "end": 0.1, "steps": 900}, "rho_step_size": {"power": 0.7}}
AGENTS = {
    "r-learning": R_LEARNING | {"max_loss": {"per_step": 0.1}},
    "r-learning-schedules": R_LEARNING | SCHEDULES | {"averaging": False, "mode": "live"},
    "r-learning-frozen": R_LEARNING | {"mode": "frozen"},
    "differential-q": {"algorithm": "differential-q", **TABLE},
    "td-frozen": {"algorithm": "td", "mode": "frozen", **TABLE},
    "sarsa-tiles": {"algorithm": "sarsa", **TILES},
}


def draw_state(ledger, rng):
    if not ledger.settings.spaces.tiling:
        return rng.randrange(18)
    values = [rng.randrange(-15, 55) / 10, rng.choice("ab"), rng.random(), rng.randrange(2, 5)]
    return ledger.settings.spaces.state(values)


def draw_steps(ledger, rng, source):
    states = [draw_state(ledger, rng) for _ in range(31)]
    return [
        (
            states[index],
            rng.choices(range(3), [60, 39, 1])[0],
            rng.randrange(-4, 12) / 4,
            states[index + 1],
            NO_ACTION,
            rng.choice([None, None, (0, 2)]),
            rng.choices(range(3), [20, 2, 1])[0] | (BY_LEARNER if source == "c" else BY_BASELINE),
            rng.choice([1.0, 1.0, 2.0]),
        )
        for index in range(30)
    ]


def draw_record(ledger, rng, time):
    source = rng.choice("abcd")
    forfeited_count = rng.randrange(2)
    kind = rng.choices(["eviction", "device", "batch", "tuples"], [1, 2, 3, 4])[0]
    if kind == "eviction" and source in ledger.sources:
        return FORGET, source, None, 0, None, 0
    if kind == "device":
        device = time, 1.0, draw_state(ledger, rng), 1, 0.5, BY_LEARNER, ()
        return TURN, source, None, 0, ([], True, device), forfeited_count
    run = rng.choice("rrrq")
    next_seq = ledger.sources[source].next(run) if source in ledger.sources else 0
    steps = draw_steps(ledger, rng, source)
    body = Batch.of(steps, 3) if kind == "batch" else steps
    return STEPS, source, run, next_seq + rng.choice([0, 0, 3]), body, forfeited_count


def run_agent(name, settings):
    ledger = Ledger(agent_settings(name, settings))
    rng = Random(0)
    entries = []
    for time in map(float, range(120)):
        if time == 20:
            first_snapshot = ledger.snapshot()
            entries.clear()
        entries.append(pack((time, [draw_record(ledger, rng, time)])))
        ledger.replay(entries[-1])
    return {"first_snapshot": first_snapshot, "log": entries, "last_snapshot": ledger.snapshot()}


content = msgpack.packb({name: run_agent(name, settings) for name, settings in AGENTS.items()})
(Path(__file__).parent / "agents.msgpack.xz").write_bytes(lzma.compress(content))
