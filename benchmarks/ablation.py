"""What each heuristic of the default learner contributes. Run: python -m benchmarks.ablation"""

import copy
import math
import time
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import gymnasium
import numpy as np
from scipy.special import stdtrit

from benchmarks.common import Table, run_parts
from rhostream.simulation.runner import Simulation
from rhostream_agents.model_based.config import DEFAULT_CONFIG
from rhostream_agents.model_based.learner import ModelBased
from support.systems import System, make_greedy_policy

SEEDS = range(200, 205)
ROLLOUT_STEPS = 1500


class Room(gymnasium.Env):
    """One reading, which action 1 raises by `power` and action 0 lowers. The setpoint is 1."""

    state_names = ("room",)

    def __init__(self, power):
        self.action_space = gymnasium.spaces.Discrete(2)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.power = power

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0.0
        return [self.room], {}

    def step(self, action):
        reward = -abs(self.room - 1)
        self.room = 0.8 * self.room + (2 * action - 1) * self.power + self.np_random.normal(0, 0.1)
        return [self.room], reward, False, False, {}


@dataclass(frozen=True)
class Task:
    system: System
    step_count: int
    random_fraction: float | None = None  # if set, the system's rule acts, with this much noise
    changed_system: System | None = None  # replaces `system` after two thirds of the steps
    settings: dict = field(default_factory=dict)


def create_system(env, **arguments):
    return System(env, arguments, None, False, ROLLOUT_STEPS)


def create_logged_task(env, step_count=700, random_fraction=0.3):
    return Task(create_system(env), step_count, random_fraction)


RESERVOIR = "support.numeric_systems:Reservoir"
ROOM = "benchmarks.ablation:Room"
ACCEPT_ALL = "'accept' if free > 0 else 'reject'"
TASKS = {
    "river": Task(create_system("river-swim"), 1500),
    "access": Task(create_system("access-control"), 2500),
    "battery": Task(create_system("battery"), 2000),
    "taxi": Task(System("endless-taxi", {}, 0.5701), 4000),
    "lake": Task(System("FrozenLake-v1", {}, None, False, 2 * ROLLOUT_STEPS, True), 2000),
    "demand change": Task(
        create_system("inventory"), 6000, None, create_system("inventory", demand=7)
    ),
    "access guarded": Task(
        create_system("access-control"), 2500, settings={"baseline": ACCEPT_ALL}
    ),
    "reservoir": Task(create_system(RESERVOIR), 250),
    "stock": Task(create_system("lost-sales"), 700),
    "room change": Task(
        create_system(ROOM, power=0.5), 1800, None, create_system(ROOM, power=-0.5)
    ),
    "house log": create_logged_task("house"),
    "thermostat log": create_logged_task("house", random_fraction=0.0),
    "reservoir log": create_logged_task(RESERVOIR),
    "pump log": create_logged_task("support.numeric_systems:Pump", 2000),
    "stock log": create_logged_task("lost-sales"),
    "queues log": create_logged_task("support.numeric_systems:EightQueues"),
}
TABLES = "river", "access", "battery"
ONLINE = "reservoir", "stock"
LOGS = "house log", "reservoir log", "pump log", "stock log"
RULES = "thermostat log", "house log", "stock log"

# Each heuristic, the config values that switch it off, and the tasks on which it can matter.
HEURISTICS = {
    "noise bonus": ({"optimism.noise_scale": 0}, TABLES),
    "bonus for unseen outcomes": ({"optimism.unseen_scale": 0}, TABLES),
    "updates between plans": ({"optimism.updates_between_plans": False}, ("taxi", "battery")),
    "smaller bonus if deterministic": ({"tabular_model.prior_stochastic_pairs": 1e12}, ("taxi",)),
    "no detours under a rule": ({"optimism.baseline_timeout_steps": -1}, ("access guarded",)),
    "exogenous pooling": ({"tabular_model.max_exogenous_levels": 0}, ("access", "battery")),
    "pessimism": ({"tabular_evaluation.pessimism": 0}, ("access", "battery", "lake")),
    "larger prior on promising pairs": (
        {"tabular_evaluation.promising_prior_count": 0.01},
        ("access", "battery", "lake"),
    ),
    "cross-validated rho": ({"tabular_evaluation.held_out_weight": 0}, ("access", "battery")),
    "forgetting after a change": (
        {"drift.sum_offset": math.inf, "drift.max_offset": math.inf},
        ("demand change",),
    ),
    "novelty bonus": ({"planning.grid.novelty_steps": 0}, ONLINE),
    "extrapolation penalty": ({"planning.extrapolation_penalty": 0}, (*ONLINE, "house log")),
    "inverse gap weighting": ({"planning.initial_regret": 0, "planning.lasting_regret": 0}, ONLINE),
    "early refit on drift": ({"residual_drift.z": math.inf}, ("room change",)),
    "time as an input": ({"regression.spline.time_penalty": math.inf}, ("room change",)),
    "tie break by habit": ({"planning.grid.tie_break": 0}, RULES),
    "knots beyond the data": (
        {"planning.grid.dense_end_margins": (), "planning.grid.sparse_end_margins": ()},
        ("reservoir", "house log", "pump log"),
    ),
    "more knots at the dense end": (
        {"planning.grid.dense_end_margins": DEFAULT_CONFIG.planning.grid.sparse_end_margins},
        ("reservoir", "house log", "pump log"),
    ),
    "fewer exogenous knots": (
        {"planning.grid.exogenous_weight": 1},
        ("house log", "reservoir log"),
    ),
    "a knot for each clock tick": (
        {"planning.grid.knots_beside_clock": math.inf},
        ("house log", "thermostat log"),
    ),
    "LSPI focus on good states": ({"planning.lspi.reward_focus": 0}, ("queues log",)),
    "lower threshold for actions": ({"regression.spline.action_penalty": 0}, LOGS),
    "discount on irregular terms": ({"regression.spline.irregular_term_weight": 1}, LOGS),
    "main effects first": ({"regression.spline.prefers_main_effects": False}, LOGS),
    "three-way action terms": (
        {"regression.spline.max_three_way_actions": 0},
        ("house log", "pump log"),
    ),
    "variance floor on few rows": ({"regression.spline.low_support_variance": 0}, LOGS),
    "long blocks for time terms": (
        {"regression.spline.obvious_fraction": 0},
        ("house log", "reservoir log", "room change"),
    ),
    "refit without jumps": ({"regression.field.max_robust_fits": 1}, ("house log", "pump log")),
    "persistence by slope": (
        {"regression.field.min_persistent_slope": math.inf},
        ("thermostat log", "house log"),
    ),
    "control by permutation test": ({"regression.field.min_action_effect": math.inf}, RULES),
    "control by small clear gains": (
        {"regression.field.small_reduction_z": math.inf},
        ("house log", "reservoir log", "queues log"),
    ),
    "leaf bias": ({"regression.leaf_bias_z": 1e6}, ("house log", "pump log", "stock log")),
    "penalty on irrelevant splits": (
        {"regression.irrelevant_field_penalty": 0},
        ("house log", "pump log"),
    ),
    "rare rewards": ({"regression.rare_reward_z": math.inf}, ("pump log", "stock log")),
    "calibration of gaps": ({"evaluation.calibrates_gaps": False}, ("stock", "room change")),
    "choice of window": ({"evaluation.window_fractions": (1,)}, ("lake",)),
    "noise from the later half": ({"evaluation.half_noise_factor": 1e9}, ("lake",)),
}


class Result(NamedTuple):
    mean_reward: float
    greedy_gain: float
    rho_error: float  # absolute
    cpu_seconds: float
    has_interval: bool
    is_covered: bool


def replace_value(config, path, value):
    """Return `config` with the field at the dotted `path` set to `value`."""
    name, _, rest = path.partition(".")
    value = replace_value(getattr(config, name), rest, value) if rest else value
    return copy.replace(config, **{name: value})


def observe_rule(task: Task, agent, seed):
    """Let the system's rule act while `agent` observes. Return the mean reward."""
    env = task.system.make_env()
    rng = Random(seed)
    state, _ = env.reset(seed=seed)
    for _ in range(task.step_count):
        action = env.unwrapped.rule(state)
        if rng.random() < task.random_fraction:
            action = rng.randrange(env.action_space.n)
        next_state, reward, *_ = env.step(int(action))
        agent.observe(state, agent.spaces.actions.get_label(int(action)), reward, next_state)
        state = next_state
    return agent.reward_rate


def train_online(task: Task, agent, seed):
    """Let `agent` act. Return the mean reward since the start, or since the change."""
    simulation = Simulation(task.system.make_env(), agent, seed)
    step_count = task.step_count
    if task.changed_system:
        simulation.run(step_count * 2 // 3)
        step_count -= simulation.step_count
        simulation = Simulation(task.changed_system.make_env(), agent, seed)
    simulation.run(step_count)
    return simulation.total_reward / (
        simulation.episode_count if task.system.is_episodic else simulation.total_duration
    )


@cache
def run_task(task_name, seed, config=DEFAULT_CONFIG):
    task: Task = TASKS[task_name]
    with patch.object(ModelBased, "config", config):
        start_time = time.process_time()
        agent = task.system.make_agent(seed, **task.settings)
        train = train_online if task.random_fraction is None else observe_rule
        mean_reward = train(task, agent, seed)
        rho = agent.rho
        cpu_seconds = time.process_time() - start_time
        system: System = task.changed_system or task.system
        gain = system.evaluate_policy(make_greedy_policy(agent), seed)
        interval = agent.rho_interval
    is_covered = interval is not None and interval[0] <= gain <= interval[1]
    return Result(mean_reward, gain, abs(rho - gain), cpu_seconds, interval is not None, is_covered)


@cache
def compute_scale(task_name):
    """Return how far the best known gain, or else the default's, is from the uniform policy's."""
    task: Task = TASKS[task_name]
    system: System = task.changed_system or task.system
    gains = [run_task(task_name, seed).greedy_gain for seed in SEEDS]
    return abs((system.best_gain or np.median(gains)) - system.evaluate_random_policy())


def format_effect(differences):
    """Return the mean in percent with its 95% margin, in bold if that excludes 0."""
    if not differences.any():
        return "0"
    mean = 100 * differences.mean()
    error = 100 * differences.std(ddof=1) / math.sqrt(len(differences))
    margin = stdtrit(len(differences) - 1, 0.975) * error
    return ("**{}**" if abs(mean) > margin else "{}").format(f"{mean:+.1f} ± {margin:.1f}")


def build_config(name):
    config = DEFAULT_CONFIG
    for path, value in HEURISTICS[name][0].items():
        config = replace_value(config, path, value)
    return config


def build_row(name):
    task_names = HEURISTICS[name][1]
    runs = [(task_name, seed) for task_name in task_names for seed in SEEDS]
    enabled = Result(*np.array([run_task(*run) for run in runs]).T)
    disabled = Result(*np.array([run_task(*run, build_config(name)) for run in runs]).T)
    scales = np.array([compute_scale(task_name) for task_name, _ in runs])
    effects = (np.array(disabled[:3]) - np.array(enabled[:3])) / scales
    coverage = (f"{x.is_covered.sum():.0f}/{x.has_interval.sum():.0f}" for x in (enabled, disabled))
    return [
        name,
        ", ".join(task_names),
        f"{effects.any(axis=0).sum()}/{len(runs)}",
        *map(format_effect, effects),
        " to ".join(coverage),
        f"{disabled.cpu_seconds.sum() / enabled.cpu_seconds.sum() - 1:+.0%}",
    ]


def measure_heuristics():
    for task_name in (
        "river",
        "pump log",
    ):  # compiles the kernels, so that no measured run includes that
        run_task(task_name, SEEDS.stop)
    headings = "switched off", "tasks", "runs changed", "earned", "greedy gain", "rho's error"
    return Table([*headings, "intervals that cover", "CPU"], map(build_row, HEURISTICS))


if __name__ == "__main__":
    run_parts([measure_heuristics])
