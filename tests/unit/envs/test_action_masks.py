"""Simulators that follow sb3-contrib's `action_masks()` convention."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rhostream
from rhostream.simulation.runner import make_simulation
from rhostream_envs.access_control import AccessControl
from rhostream_envs.errors import EnvError


class Corridor(gymnasium.Env):
    """Only one action is valid in each state, and any other raises."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        assert action == self.position
        self.position += 1
        return self.position, 1.0, self.position == 3, False, {}


class MaskedCorridor(Corridor):
    def action_masks(self):
        return [action == self.position for action in range(3)]


class MaskWrapper(gymnasium.Wrapper):
    def __init__(self, env, get_mask):
        super().__init__(env)
        self.get_mask = get_mask

    def action_masks(self):
        return self.get_mask(self.env)


def make_wrapped_env():
    """Return an environment whose `action_masks` raises IndexError in the terminal state."""
    masked_env = MaskWrapper(Corridor(), lambda env: np.eye(3)[env.position])
    return gymnasium.wrappers.TimeLimit(masked_env, 10)


def make_sync_vector(mode):
    return SyncVectorEnv([make_wrapped_env] * 2, autoreset_mode=AutoresetMode(mode))


def make_async_vector():
    return AsyncVectorEnv([MaskedCorridor] * 2)


def make_masked_task(mask):
    return MaskWrapper(AccessControl(), lambda _: mask)


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        ("MaskedCorridor", {}),
        ("make_wrapped_env", {}),
        ("make_async_vector", {}),
        *(("make_sync_vector", {"mode": mode.value}) for mode in AutoresetMode),
    ],
)
def test_a_simulation_takes_only_valid_actions(factory, arguments):
    name = f"test_action_masks:{factory}"
    agent = rhostream.make_agent(env=name, env_args=arguments, seed=0)
    env = rhostream.make_env(name, **arguments)
    simulation = make_simulation(env, agent, 0)
    simulation.run(60)
    env.close()
    assert (simulation.episode_count, agent.transitions) == (20, 60)


def test_action_masks_restricts_the_mask_in_info():
    env = rhostream.make_env("test_action_masks:make_masked_task", mask=[True, False])
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [1, 0]


def test_a_mask_of_the_wrong_size_is_an_error():
    env = rhostream.make_env("test_action_masks:make_masked_task", mask=[True])
    with pytest.raises(EnvError, match=r"action_masks\(\) must return an entry for each of its 2"):
        env.reset()
