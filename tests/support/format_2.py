"""The agents of the format 2 fixture, their messages, and the figures that are compared.

data/format-2/write.py ran this module against the release, as of the commit that added the
fixture. test_format_2.py runs it against the current code, so the messages must never change.
"""

import json
import math
from random import Random

import numpy as np

from rhostream.reporting.status import WorkerStatus, build_status
from support import scenarios

START_TIME = 1_800_000_000.0
READINGS = {"state": {"x": "reading", "hour": {"period": 24}}, "actions": [0, 0.5, 1]}
WIDE = {"state": {f"x{index}": "reading" for index in range(7)}, "actions": [0, 0.5, 1]}
BOUND = {
    "algorithm": "q-learning",
    "actions": ["off", "on"],
    "state": {"room": {"min": 15, "max": 25, "bins": 5}},
    "every": "15m",
    "inputs": {
        "room": {"topic": "room"},
        "kwh": {"topic": "meter", "counter": True},
        "executed": {"topic": "relay"},
    },
    "output": {"topic": "pump"},
    "hold": {"on": "30m"},
    "cost": "0.3 * kwh + max(0, 20 - room)",
    "baseline": "'on' if room < 20.3 else 'off'",
    "fallback": "on",
}
READING_AGENTS = {
    "regression-grid": READINGS,
    "regression-quadratic": WIDE,
    "fitted-bins": {"algorithm": "q-learning", **READINGS},
}
FLEET = {"algorithm": "sarsa", **READINGS, "max_loss": 0, "max_sources": 2}
AGENTS = scenarios.AGENTS | READING_AGENTS | {"bound": BOUND, "fleet": FLEET}
BACKUPS = ["guarded", "regression-grid", "bound"]
PHASES = (
    scenarios.iter_commits_before_snapshot,
    scenarios.iter_commits_after_snapshot,
    scenarios.iter_commits_after_upgrade,
)
STATUS_KEYS = [
    *("transitions", "rho", "rho_iterate", "rho_interval", "td_error", "reward_rate"),
    *("cumulative_reward", "action_shares", "handed_back", "skipped", "gaps", "history"),
    *("unrewarded", "outliers", "last_outliers", "missing", "sources", "last_transition"),
    *("advantage", "advantage_interval", "cumulative_advantage", "guard_slack", "earnings"),
]


def send_phase(bench, name, phase_index):
    bench.now = START_TIME + 100 * phase_index if name != "bound" else bench.now or START_TIME
    if name == "bound":
        send_ticks(bench, phase_index)
    elif name == "fleet":
        send_fleet_steps(bench, phase_index)
    elif name in READING_AGENTS:
        send_readings(bench, name, phase_index)
    else:
        for source, kind, payloads in PHASES[phase_index](name):
            bench.send_messages(*payloads, source=source, kind=kind)


def send_readings(bench, name, phase_index):
    """Send a linear system's transitions, one outlier, and a step that stays pending."""
    rng = Random(phase_index)
    fields = list(AGENTS[name]["state"])
    messages = []
    state = [1.0] * len(fields)
    for index in range(500 if phase_index == 0 else 40):
        action = rng.choice([0, 0.5, 1])
        next_state = [round(0.8 * value + action - 0.5 + rng.gauss(0, 0.3), 3) for value in state]
        if "hour" in fields:
            next_state[-1] = (state[-1] + 1) % 24
        reward = 1e6 if index == 300 else -sum(x**2 for x in state[:-1]) - 0.1 * action
        messages.append({"state": state, "action": action, "reward": reward})
        messages[-1]["next_state"] = state = next_state
    bench.send_messages(*messages, source="plant")
    request = {"id": phase_index, "state": state, "reward": -1, "executed": 1}
    bench.send_messages(request, source="device", kind="step")


def send_fleet_steps(bench, phase_index):
    """Send steps from new devices, so that those of earlier phases time out and are evicted."""
    bench.now = START_TIME + 2 * 86_400 * phase_index
    for source in (f"a{phase_index}", f"b{phase_index}"):
        for index in range(40):
            bench.now += 1
            request = {"state": [index % 7, index % 24], "reward": index % 5, "baseline": 1}
            bench.send_messages(request, source=source, kind="step")


def send_ticks(bench, phase_index):
    """Run ticks with a relay that ignores commands, so the history is independent of sampling."""
    if phase_index != 1:
        bench.send_messages(b"ON" if phase_index else b"OFF", kind="learner", source="set")
    for index in range(100 * phase_index, 100 * phase_index + (100 if phase_index == 0 else 6)):
        bench.now += 1
        bench.publish_reading("relay", "on" if index // 3 % 2 else "off")
        bench.now += 800
        bench.publish_reading(
            "room", "unavailable" if index == 50 else 20 + round(math.sin(index), 1)
        )
        bench.publish_reading("meter", 800 + index / 2)
        bench.run_tick()


def read_figures(bench):
    """Return the figures as JSON data, from the stored plans and without planning again."""
    state = bench.state
    status = vars(build_status(bench.processor, WorkerStatus(), bench.now))
    values = state.agent.learner.values()
    devices = {name: source.device for name, source in state.sources.items() if source.device}
    figures = {key: status[key] for key in STATUS_KEYS} | {
        "inputs": [[item["name"], item["value"], item["age"]] for item in status["inputs"]],
        "values": values.values[:200],
        "preferences": values.preferences[:200],
        "pending": {name: device.action_record.state for name, device in devices.items()},
        "last_records": bench.read_history()[-3:],
        "timeline": state.timeline.points[-3:],
    }
    return json.loads(json.dumps(figures, default=lambda array: np.asarray(array).tolist()))
