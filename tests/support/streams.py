"""Recorded and simulated streams of transitions, and agents that are trained on them."""

import numpy as np

import rhostream
from rhostream.simulation.runner import Simulation
from rhostream_envs.model import model_of
from rhostream_envs.solver import compute_gain, solve

CART_POLE_FIELDS = {
    str(index): {"min": -limit, "max": limit, "tiles": 6}
    for index, limit in enumerate([2.4, 3, 0.21, 3.5])
}


def generate_random_columns(row_count, seed=0, state_count=44, action_count=2):
    """Return the states, actions, rewards and next states of uniformly random transitions."""
    rng = np.random.default_rng(seed)
    path = rng.integers(state_count, size=row_count + 1)
    return (
        path[:-1],
        rng.integers(action_count, size=row_count),
        rng.normal(3, 2, row_count),
        path[1:],
    )


def convert_to_rows(columns):
    return [list(row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def train_on_columns(columns, algorithm="r-learning", **settings):
    """Return a local agent that has observed the transitions in `columns`."""
    agent = rhostream.make_agent(algorithm, **{"states": 44, "actions": 2} | settings)
    agent.observe_many(*columns)
    return agent


def assert_report_matches(report, agent):
    """Assert that a service's `report` equals the local `agent`, bit for bit."""
    assert report["transitions"] == agent.transitions
    assert (report["rho"], report["rho_iterate"]) == (agent.rho, agent.rho_iterate)
    np.testing.assert_array_equal(np.array(report["values"], float), agent.values)


def train_in_simulation(
    algorithm, env, step_count, seed=0, env_args=None, **settings
) -> Simulation:
    """Return a simulation in which a new agent has trained for `step_count` steps."""
    env_args = env_args or {}
    agent = rhostream.make_agent(algorithm, env=env, env_args=env_args, seed=seed, **settings)
    simulation = Simulation(rhostream.make_env(env, **env_args), agent, seed)
    simulation.run(step_count)
    return simulation


def compute_relative_gain(simulation: Simulation):
    """Return the gain of the agent's greedy policy, divided by the optimal gain."""
    model = model_of(simulation.env)
    return compute_gain(model, simulation.agent.greedy_actions()) / solve(model).optimum


def _get_state_index(state):
    return state["free"] * 4 + state["priority"]


def record_threshold_policy(row_count, seed=0, deviation_probability=0.0, **env_args):
    """Return columns of access control under the threshold policy "accept payments 4 and 8".

    The policy takes the opposite action with probability `deviation_probability`.
    """
    env = rhostream.make_env("access-control", **env_args)
    rng = np.random.default_rng(seed)
    state, _ = env.reset(seed=seed)
    steps = []
    for is_deviation in (rng.random(row_count) < deviation_probability).tolist():
        action = int(state["free"] > 0 and (state["priority"] >= 2) != is_deviation)
        next_state, reward, *_ = env.step(action)
        steps.append((_get_state_index(state), action, reward))
        state = next_state
    states, actions, rewards = map(np.array, zip(*steps, strict=True))
    return states, actions, rewards, np.append(states[1:], _get_state_index(state))


def solve_threshold_policy(discount=None):
    """Return the exact state values and gain of the policy of `record_threshold_policy`."""
    model = model_of(rhostream.make_env("access-control"))
    states = np.arange(44)
    policy = ((states % 4 >= 2) & (states >= 4)).astype(int)
    transition_matrix = np.array(
        [model.compute_expectation(model.next_state == state)[states, policy] for state in states]
    ).T
    rewards = model.compute_expectation(model.reward)[states, policy]
    rho = compute_gain(model, policy)
    if discount is None:
        return np.linalg.lstsq(np.eye(44) - transition_matrix, rewards - rho, rcond=1e-9)[0], rho
    return np.linalg.solve(np.eye(44) - discount * transition_matrix, rewards), rho


def collect_returns(simulation: Simulation, max_steps=np.inf, max_episodes=np.inf):
    """Train until either limit is reached, and return each completed episode's return."""
    reward_totals = [simulation.total_reward]
    while simulation.step_count < max_steps and simulation.episode_count < max_episodes:
        episode_count = simulation.episode_count
        simulation.run(1)
        if simulation.episode_count > episode_count:
            reward_totals.append(simulation.total_reward)
    return np.diff(reward_totals)


def run_episode(env, policy, start_state=None):
    """Return the states of one episode of a toy-text `env`, truncated after 200 steps."""
    path = [env.reset()[0]]
    if start_state is not None:
        path[0] = env.unwrapped.s = start_state
    while len(path) <= 200:
        state, _, terminated, *_ = env.step(policy(path[-1]) or 0)
        path.append(int(state))
        if terminated:
            break
    return path


def compute_max_shortfall(rewards, baseline_rate, start_step):
    """Return the running mean reward's largest relative deficit, from step `start_step` on."""
    running_means = np.cumsum(rewards) / np.arange(1, len(rewards) + 1)
    return (baseline_rate - running_means[start_step:].min()) / abs(baseline_rate)
