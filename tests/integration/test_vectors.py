"""Gymnasium's vector environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rhostream
from rhostream.simulation.runner import make_simulation
from support.servers import run_cli as run_cli


class TwoStepEnv(gymnasium.Env):
    """Each step pays 1, and the second ends the episode."""

    observation_space = gymnasium.spaces.Dict({"at": gymnasium.spaces.Discrete(3)})
    action_space = gymnasium.spaces.Discrete(2)
    action_labels = ("walk", "wait")

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return {"at": 0}, {"action_mask": np.array([1, 0], np.int8)}

    def step(self, action):
        assert action == 0
        self.position += 1
        mask = np.array([self.position < 2, 0], np.int8)
        return {"at": self.position}, 1.0, self.position == 2, False, {"action_mask": mask}


class AnyActionEnv(TwoStepEnv):
    def step(self, action):
        return super().step(0)


def make_vector_env(mode="NextStep"):
    return SyncVectorEnv([TwoStepEnv] * 3, autoreset_mode=AutoresetMode(mode))


@pytest.mark.parametrize("mode", [mode.value for mode in AutoresetMode])
def test_autoreset_steps_are_skipped(mode):
    settings = {"env": "test_vectors:make_vector_env", "env_args": {"mode": mode}}
    agent = rhostream.make_agent(objective="rate", **settings)
    simulation = make_simulation(
        rhostream.make_env("test_vectors:make_vector_env", mode=mode), agent, 0
    )
    simulation.run(600)
    assert agent.transitions == 600
    assert (simulation.episode_count, simulation.completed_episode_reward) == (300, 600)
    assert (agent.reward_rate, agent.rho) == (1, pytest.approx(1, abs=1e-3))
    assert not np.isnan(agent.values[:2, 0]).any()
    assert np.isnan(agent.values[2]).all()


def test_sdk_sends_episodes_contiguously(start_service):
    service = start_service("[agents.a]\nstate.at = 3\nactions = 2\n")
    envs = SyncVectorEnv([AnyActionEnv] * 4)
    states, _ = envs.reset()
    with rhostream.connect_sync("a", service.broker_url) as agent:
        for _ in range(151):
            actions = agent.act_many(states)
            next_states, rewards, terminated, truncated, _ = envs.step(actions)
            agent.observe_vector(states, actions, rewards, next_states, terminated, truncated)
            states = next_states
    report = service.wait_for_transitions("a", 4 * 101)
    assert (report["rho"], report["rho_unit"]) == (pytest.approx(2, abs=0.02), "episode")
    assert report["reward_rate"] == 2
    assert service.get_metric("rho_per_episode") == 1


def test_cli_accepts_vector_environments(start_service):
    service = start_service('[agents.lake]\nenv = "FrozenLake-v1"\n')
    arguments = "FrozenLake-v1", "--set", "num_envs=4", "--steps", 400
    result = run_cli("simulate", *arguments, "--agent", "lake", "--broker", service.broker_url)
    assert f"{service.get_report('lake')['transitions']} transitions stored" in result.stdout
    result = run_cli(
        "compare", "CartPole-v1", *arguments[1:], "--seeds", 1, "--algorithms", "random"
    )
    assert "per episode" in result.stdout, result.stderr


def test_invalid_step_names_the_copy_and_adds_no_transition():
    agent = rhostream.make_agent(states=3, actions=2)
    no_ends = [False, False]
    with pytest.raises(rhostream.Refusal, match="copy 1: next_state"):
        agent.observe_vector([0, 0], [0, 0], [1, 1], [1, 7], no_ends, no_ends)
    with pytest.raises(rhostream.Refusal, match="rewards has 1"):
        agent.observe_vector([0, 0], [0, 0], [1], [1, 1], no_ends, no_ends)
    assert agent.transitions == 0


def test_manual_reset_loses_no_step():
    agent = rhostream.make_agent(states=3, actions=["off", "on"])
    mask = np.array([0, 1], np.int8)
    agent.observe_vector((0, 0), ("on", "off"), [1, 1], [2, 2], [True, True], [False, False])
    assert agent.act_many([0, 0], allowed=[mask, mask]).tolist() == ["on", "on"]
    agent.reset_vector()
    agent.observe_vector((0, 0), ("on", "off"), [1, 1], [1, 1], [False, False], [False, False])
    assert agent.transitions == 4
