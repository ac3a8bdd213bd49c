"""Seeded runs of every learner through every interface, reduced to checksums.

After a deliberate change of behaviour, record them again:
`PYTHONPATH=tests python -m support.golden_runs '*'`.
"""

import fnmatch
import json
import math
import sys
import zlib
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import msgpack
import numpy as np

import rhostream
from rhostream.log_import.log_reader import read_log
from rhostream.log_import.policy_analysis import evaluate_log
from rhostream.log_import.table import LogLayout
from rhostream.protocol import policies
from rhostream.reporting.explanation import explain_state
from rhostream.reporting.status import WorkerStatus, build_status
from rhostream.settings.agents import parse_agent_settings
from rhostream_agents.learner import PlanType
from rhostream_agents.registry import BUILT_IN_LEARNERS
from rhostream_agents.transitions import Transition, Transitions
from support.harness import AgentHarness
from support.servers import REPOSITORY_ROOT

RECORD_PATH = REPOSITORY_ROOT / "tests/data/golden_runs.json"
STEP_COUNT, REGRESSION_STEP_COUNT = 2200, 400  # the first passes two reviews and four refits
ACTION_COUNT = 3


class Queue:
    """A table of 6 x 2 states, with masks, episodes, durations and one outlier."""

    def __init__(self, seed):
        self.settings = {"state": {"length": {"min": 0, "max": 5}, "load": ["low", "high"]}}
        self._rng, self._step_count = Random(seed), 0
        self.state = {"length": 0, "load": "low"}

    def get_allowed(self):
        return [True, True, False] if self.state["length"] == 5 else None

    def get_baseline(self):
        return 1

    def step(self, action):
        rng, length = self._rng, self.state["length"]
        self._step_count += 1
        reward = action * (2 if self.state["load"] == "high" else 1) - 0.7 * length + rng.random()
        length = min(max(length + action - rng.randrange(3), 0), 5)
        self.state = {"length": length, "load": rng.choice(["low", "high"])}
        optional = {"next_allowed": self.get_allowed(), "truncated": rng.random() < 0.01}
        optional |= {"duration": 2.0} if rng.random() < 0.05 else {}
        return 1e5 if self._step_count == 700 else reward, optional


class Tank:
    """Two readings, of which one has no declared range."""

    def __init__(self, seed, level=(("min", 0), ("max", 10), ("bins", 5))):
        self.settings = {"state": {"level": dict(level), "price": "reading"}}
        self._rng = Random(seed)
        self.state = {"level": 5.0, "price": 1.0}

    def get_allowed(self):
        return None

    def get_baseline(self):
        return 2 if self.state["level"] < 5 else 0

    def step(self, action):
        level, price = self.state["level"], self.state["price"]
        reward = -price * action - 0.2 * (level - 5) ** 2
        level = min(max(level + 0.6 * (action - 1) + self._rng.gauss(0, 0.2), 0), 10)
        self.state = {"level": level, "price": 0.8 * price + 0.4 * self._rng.random()}
        return reward, {}


def create_tiled_tank(seed):
    return Tank(seed, {"min": 0, "max": 10, "tiles": 4})


def get_settings(algorithm, system):
    return {"algorithm": algorithm, "actions": ACTION_COUNT, "seed": 1, **system.settings}


def get_step_count(algorithm, system):
    is_regression = algorithm == "model-based" and isinstance(system, Tank)
    return REGRESSION_STEP_COUNT if is_regression else STEP_COUNT


def compute_checksum(value):
    data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
    return f"{zlib.crc32(data):08x}"


def summarize_run(actions, values, rho):
    values = np.nan_to_num(values, nan=math.pi)  # NaN has many bit patterns
    return {"actions": compute_checksum(actions), "values": compute_checksum(values), "rho": rho}


def summarize_harness(actions, harness):
    return summarize_run(actions, harness.values, harness.state.policy_view.get_estimate().rho)


def run_in_process(algorithm, create_system, has_baseline=False, **settings):
    system, actions = create_system(0), []
    agent = rhostream.make_agent(**get_settings(algorithm, system), **settings)
    for _ in range(get_step_count(algorithm, system)):
        state, baseline = system.state, system.get_baseline() if has_baseline else None
        actions.append(agent.act(state, system.get_allowed(), baseline))
        reward, optional = system.step(actions[-1])
        agent.observe(state, actions[-1], reward, system.state, **optional)
    return summarize_run([actions, agent.cumulative_advantage], agent.values, agent.rho)


def run_guarded(algorithm, create_system):
    return run_in_process(algorithm, create_system, has_baseline=True, max_loss=0.2)


def run_with_formulas(algorithm, create_system):
    field = next(iter(create_system(0).state))
    formulas = {"allow": {"2": f"{field} < 4.5"}, "baseline": f"2 if {field} < 2 else 0"}
    return run_in_process(algorithm, create_system, max_loss=0.2, **formulas)


def run_fleet(algorithm, create_system):
    systems, actions = {f"unit-{seed}": create_system(seed) for seed in range(4)}, []
    agent = rhostream.make_agent(**get_settings(algorithm, systems["unit-0"]))
    for _ in range(get_step_count(algorithm, systems["unit-0"]) // len(systems)):
        actions += [agent.act(s.state, s.get_allowed(), source=n) for n, s in systems.items()]
        for (name, system), action in zip(systems.items(), actions[-len(systems) :], strict=True):
            state, (reward, optional) = system.state, system.step(action)
            agent.observe(state, action, reward, system.state, name, **optional)
    return summarize_run(actions, agent.values, agent.rho)


def run_decisions(algorithm, create_system):
    """Action 2 loses a third of its rewards."""
    system, actions, now, rng = create_system(0), [], 0.0, Random(0)
    settings = get_settings(algorithm, system)
    agent = rhostream.make_agent(**settings, clock=lambda: now, reward_timeout=0.5)
    for _ in range(get_step_count(algorithm, system) // 2):
        decision = agent.decide(system.state, system.get_allowed())
        actions.append(decision.action)
        reward, _ = system.step(decision.action)
        if decision.action != 2 or rng.random() > 1 / 3:
            decision.reward(reward)
        now += 1
    return summarize_run([actions, agent.unrewarded], agent.values, agent.rho)


def record_random_steps(algorithm, system):
    rng, steps = Random(0), []
    for _ in range(get_step_count(algorithm, system)):
        state, action = system.state, rng.randrange(2 if system.get_allowed() else ACTION_COUNT)
        steps.append((state, action, system.step(action)[0], system.state))
    return steps


def run_batches(algorithm, create_system):
    system = create_system(0)
    agent = rhostream.make_agent(**get_settings(algorithm, system))
    agent.observe_many(*zip(*record_random_steps(algorithm, system), strict=True))
    return summarize_run([agent.greedy(system.state)], agent.values, agent.rho)


def run_policy_download(algorithm, create_system):
    """A batch goes to the service, and its policy comes back as the SDK receives it."""
    system = create_system(0)
    harness = AgentHarness(**get_settings(algorithm, system), states=None)
    spaces, agent = harness.spaces, harness.state.agent
    rows = [
        Transition(spaces.encode_state(state), action, reward, spaces.encode_state(next_state))
        for state, action, reward, next_state in record_random_steps(algorithm, system)
    ]
    harness.send_messages(harness.encode_batch(Transitions.from_rows(rows, ACTION_COUNT)))
    agent.planning.update_plan(PlanType.BEHAVIOR)
    feed = policies.PolicyFeed(spaces, harness.state.policy_view.get_policy(), agent.problem.ranges)
    replica = policies.apply_message(
        None, msgpack.unpackb(msgpack.packb(feed.build_message(None, 0).to_dict()))
    )
    rng = Random(0)
    draws = [replica.get_distribution(row.state).sample_action(None, rng) for row in rows[:200]]
    return summarize_harness(draws, harness)


def get_explanation(harness):
    status = build_status(harness.processor, WorkerStatus(), harness.now)
    harness.state.agent.planning.update_plan(PlanType.EVALUATION)
    explanation = explain_state(harness.state, status, harness.state.latest_state)
    probabilities = [option.probability for option in explanation.actions]
    return explanation.action, str(explanation.reason), explanation.best, probabilities


def run_device(algorithm, create_system):
    system, replies, outcome = create_system(0), [], {}
    harness = AgentHarness(**get_settings(algorithm, system), states=None, max_loss=0.2)
    for index in range(get_step_count(algorithm, system) // 2):
        harness.now += 1
        request = {"state": system.state, "baseline": system.get_baseline(), **outcome}
        request |= {"allowed": allowed} if (allowed := system.get_allowed()) else {}
        (reply,) = harness.send_messages(request, kind="step")
        replies += [reply, get_explanation(harness)] if index % 100 == 99 else [reply]
        outcome = {"reward": system.step(reply["action"])[0]}
    return summarize_harness(replies, harness)


def run_ticks(algorithm, create_system):
    """With a hold, an `allow`, and a sensor that fails for some ticks."""
    system, commands = create_system(0), []
    field = next(iter(system.state))
    binding = {
        "every": "1m",
        "inputs": {name: {"topic": name, "timeout": "90s"} for name in system.state},
        "output": {"topic": "command"},
        "cost": f"({field} - 3) ** 2 + action",
        "baseline": f"2 if {field} < 3 else 0",
        "allow": {"2": f"{field} < 4.5"},
        "hold": {"2": "2m"},
        "fallback": 1,
    }
    harness = AgentHarness(**get_settings(algorithm, system), **binding, states=None, max_loss=0.2)
    harness.now = 1_800_000_000.0
    for index in range(get_step_count(algorithm, system) // 2):
        harness.now += 10
        for name, value in system.state.items():
            if not (name == field and 150 <= index < 155):
                harness.publish_reading(name, value)
        command = harness.run_tick()
        commands += [command, get_explanation(harness)] if index % 50 == 49 else [command]
        system.step(command)
    return summarize_harness([commands, harness.state.control.skipped_step_count], harness)


def run_replay(algorithm, create_system):
    system = create_system(0)
    lines = [",".join([*system.state, "action", "reward"])]
    for state, action, reward, _ in record_random_steps(algorithm, system):
        lines.append(",".join(map(str, [*state.values(), action, reward])))
    settings = parse_agent_settings("a", get_settings(algorithm, system))
    with TemporaryDirectory() as directory:
        (path := Path(directory, "log.csv")).write_text("\n".join(lines))
        log = read_log(path, settings, LogLayout("action", "reward", False), lambda _: None)
    findings = evaluate_log(log.transitions, settings.spaces)
    return summarize_run(findings.policy, findings.values, findings.learned.rho)


RUNNERS = (
    run_in_process,
    run_guarded,
    run_with_formulas,
    run_fleet,
    run_decisions,
    run_batches,
    run_policy_download,
    run_device,
    run_ticks,
)
SYSTEMS = {"table": Queue, "readings": Tank, "tiles": create_tiled_tank}
RUNS = {
    f"{algorithm}-{system}-{runner.__name__.removeprefix('run_')}": (runner, algorithm, system)
    for runner, algorithm, system in [
        *product(RUNNERS, BUILT_IN_LEARNERS, ["table"]),
        *product(RUNNERS, ["model-based", "r-learning"], ["readings"]),
        *product(RUNNERS, ["sarsa"], ["tiles"]),
        *product([run_replay], ["model-based"], ["table", "readings"]),
    ]
}


def execute_run(name):
    runner, algorithm, system = RUNS[name]
    return runner(algorithm, SYSTEMS[system])


def get_platform_checksum():
    """Return a checksum of results whose last bits depend on the CPU and the math libraries."""
    matrix = np.random.default_rng(0).normal(size=(200, 40))
    solution = np.linalg.lstsq(matrix, np.exp(matrix[:, 0]) + np.sin(matrix[:, 1]))[0]
    return compute_checksum(matrix.T @ matrix @ solution)


if __name__ == "__main__":
    record = json.loads(RECORD_PATH.read_text()) | {"platform": get_platform_checksum()}
    record |= {name: execute_run(name) for name in fnmatch.filter(RUNS, sys.argv[1])}
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in record.items())
    RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
