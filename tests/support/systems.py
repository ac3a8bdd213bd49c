"""The realistic tasks, and the evaluation of policies on them."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import numpy as np
from scipy.sparse import csr_array

import rhostream
from rhostream.simulation.runner import Simulation
from rhostream_envs.task import Task

# A directory of real traces. Without it, the simulators generate synthetic traces.
TRACE_DIRECTORY = os.environ.get("TRACES")
ROLLOUT_SEED = 1000


@dataclass(frozen=True)
class System:
    """An environment, with the parameters for evaluating a policy on it."""

    env: str
    arguments: dict = field(default_factory=dict)
    best_gain: float | None = None  # the highest known gain
    has_cost_formula: bool = False  # whether the agent is given the environment's cost formula
    rollout_length: int = (
        40_000  # the length of a rollout, where the gain cannot be computed exactly
    )
    is_episodic: bool = False
    is_stationary: bool = True

    def make_env(self):
        return rhostream.make_env(self.env, **self.arguments)

    def make_agent(self, seed, **settings):
        if self.has_cost_formula:
            settings["cost"] = self.make_env().unwrapped.cost_formula
        return rhostream.make_agent(env=self.env, env_args=self.arguments, seed=seed, **settings)

    def evaluate_policy(self, policy, seed=ROLLOUT_SEED):
        """Return the gain of `policy`, a function (state, allowed action indices) -> index."""
        env = self.make_env()
        if isinstance(env, Task):
            return _compute_exact_gain(env, policy)
        return self._estimate_gain_by_rollout(env, policy, seed)

    def _estimate_gain_by_rollout(self, env, policy, seed):
        all_actions = range(env.action_space.n)
        state, _ = env.reset(seed=seed)
        total_reward = step_count = episode_count = 0
        terminated = truncated = False
        while step_count < self.rollout_length or (
            self.is_episodic and not (terminated or truncated)
        ):
            state, reward, terminated, truncated, _ = env.step(policy(state, all_actions))
            total_reward += reward
            step_count += 1
            if terminated or truncated:
                episode_count += 1
                state, _ = env.reset()
        return total_reward / (episode_count if self.is_episodic else step_count)

    def evaluate_baseline(self, seed=ROLLOUT_SEED):
        """Return the gain of the environment's baseline rule."""
        rule = self.make_env().unwrapped.rule
        return self.evaluate_policy(lambda state, _: rule(state), seed)

    def evaluate_random_policy(self):
        """Return the gain of the uniformly random policy."""
        env = self.make_env()
        if isinstance(env, Task):
            return _compute_exact_gain(env, None)
        rng = Random(0)
        return self.evaluate_policy(lambda _, allowed: rng.choice(allowed))


def _compute_exact_gain(env: Task, policy):
    """Return the gain of `policy`, or of the uniform policy for None, by power iteration.

    Only reachable states are enumerated. Observation noise is sampled once for each state.
    """
    env.reset(seed=0)
    states = [state for _, state in env.starts()]
    state_indices = {state: index for index, state in enumerate(states)}
    edges = []
    for source_index, env.state in enumerate(states):  # `states` grows during the iteration
        allowed = env.allowed(env.state)
        actions = [policy(env._get_observation(), allowed)] if policy else allowed
        for action in actions:
            for probability, next_state, reward, duration in env.outcomes(env.state, action):
                if probability > 0:
                    target_index = state_indices.setdefault(next_state, len(states))
                    if target_index == len(states):
                        states.append(next_state)
                    weight = probability / len(actions)
                    edges.append((source_index, target_index, weight, reward, duration))
    sources, targets, weights, rewards, durations = map(np.array, zip(*edges, strict=True))
    transition_matrix = csr_array((weights, (targets, sources)), (len(states),) * 2)
    distribution = np.zeros(len(states))
    distribution[: len(env.starts())] = [probability for probability, _ in env.starts()]
    for _ in range(100_000):
        change = transition_matrix @ distribution - distribution
        distribution += 0.9 * change  # damped, so that a periodic chain converges too
        if abs(change).sum() < 1e-7:
            break
    edge_frequencies = distribution[sources] * weights
    return float(edge_frequencies @ rewards / (edge_frequencies @ durations))


def make_greedy_policy(agent):
    """Return the greedy policy of `agent`, which is random where the agent has no greedy action."""
    actions = agent.spaces.actions
    rng = Random(0)

    def select_action(state, allowed):
        labels = None if len(allowed) == actions.size else [actions.get_label(a) for a in allowed]
        action = agent.greedy(state, labels)
        return rng.choice(allowed) if action is None else actions.get_index(action)

    return select_action


@dataclass(frozen=True)
class Evaluation:
    """A learner's results after `step_count` steps."""

    step_count: int
    mean_reward: float  # the reward since the start, per unit of time or per episode
    gain: float  # of the greedy policy
    rho: float | None
    interval: tuple[float, float] | None
    verdict: str
    cpu_seconds: float  # spent on learning and acting so far


def train_and_evaluate(system: System, seed, checkpoints, **settings) -> list[Evaluation]:
    """Train an agent on `system`, and evaluate it at each step count in `checkpoints`."""
    agent = system.make_agent(seed, **settings)
    simulation = Simulation(system.make_env(), agent, seed)
    # A synthetic trace depends on the seed, and the policy is specific to its training trace.
    rollout_seed = ROLLOUT_SEED if system.is_stationary else seed
    cpu_seconds = 0.0
    evaluations = []
    for step_count in checkpoints:
        start_time = time.process_time()
        simulation.run(step_count - simulation.step_count)
        rho = agent.rho
        cpu_seconds += time.process_time() - start_time
        reward_divisor = (
            simulation.episode_count if system.is_episodic else simulation.total_duration
        )
        evaluation = Evaluation(
            step_count=step_count,
            mean_reward=simulation.total_reward / reward_divisor,
            gain=system.evaluate_policy(make_greedy_policy(agent), rollout_seed),
            rho=rho,
            interval=agent.rho_interval,
            verdict=agent.verdict,
            cpu_seconds=cpu_seconds,
        )
        evaluations.append(evaluation)
    return evaluations


def _make_trace_system(env, file_name, day_count, has_formula, **arguments):
    if TRACE_DIRECTORY:
        arguments["trace"] = str(Path(TRACE_DIRECTORY, file_name))
    step_count = day_count * (96 if env == "house" else 24)
    return System(
        env, arguments, has_cost_formula=has_formula, rollout_length=step_count, is_stationary=False
    )


LOST_SALES_SYSTEMS = {
    f"lost-sales, lead {lead}{', noise' * bool(noise)}": System(
        "lost-sales", {"lead": lead, "noise": noise}, best_gain=best_gain
    )
    for noise in (0, 2)
    for lead, best_gain in ((2, -4.395), (3, -4.599), (4, -4.729))
}
OTHER_SYSTEMS = {
    "admission": System("admission", best_gain=1.876),
    "shortest-queue": System("shortest-queue", best_gain=-7.016),
    "endless-taxi": System("endless-taxi", best_gain=0.5701),
    "criss-cross": System("criss-cross", best_gain=-2.830),
    "swing-up": System("swing-up", best_gain=-0.65, rollout_length=100_000),
    "access-control, noise": System("access-control", {"noise": 2}, best_gain=3.734),
}
ENERGY_SYSTEMS = {
    f"{name}{', no formula' * (not has_formula)}": _make_trace_system(
        env, file_name, day_count, has_formula, **arguments
    )
    for has_formula in (True, False)
    for name, env, file_name, day_count, arguments in (
        ("house", "house", "brussels_year.csv", 180, {}),
        ("house, spot", "house", "brussels_year.csv", 180, {"tariff": "spot"}),
        ("home-battery", "home-battery", "solar_home_year.csv", 365, {}),
    )
}
EPISODIC_SYSTEMS = {
    name: System(name, best_gain=gain, rollout_length=100_000, is_episodic=True)
    for name, gain in (("CartPole-v1", 500), ("MountainCar-v0", -100), ("FrozenLake-v1", 0.744))
}
SYSTEMS = LOST_SALES_SYSTEMS | OTHER_SYSTEMS | ENERGY_SYSTEMS | EPISODIC_SYSTEMS
