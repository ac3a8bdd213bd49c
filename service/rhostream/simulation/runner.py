"""The interaction loop between an agent and a simulator."""

import asyncio
import copy
import time
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rhostream.errors import RhostreamError
from rhostream.protocol.transitions import read_duration
from rhostream.sdk.agents import Agent
from rhostream.sdk.local import LocalAgent
from rhostream.spaces.fields import IntegerField, LabelField, read_actions
from rhostream.spaces.spaces import Spaces
from rhostream_envs.introspection import describe_actions, describe_state
from rhostream_envs.loading import Env, VectorEnvAdapter, unwrap_action_labels


class Simulation:
    """Runs `agent` in `env`, a simulator from `make_env`, and resets `env` after each episode."""

    def __init__(self, env: Env, agent: Agent | LocalAgent, seed: int | None) -> None:
        self.env = unwrap_action_labels(env)
        self.agent = agent
        self.step_count = 0
        self.episode_count = 0
        self.total_reward = 0.0
        self.completed_episode_reward = 0.0  # excludes the unfinished episode
        self.total_duration = 0.0
        self.has_out_of_range_readings = False
        self._env_actions = _map_actions(env, agent.spaces)
        self._index_spaces = _get_index_spaces(env, agent.spaces)
        self._reset_env(seed)

    def _reset_env(self, seed: int | None) -> None:
        self._set_observation(*self.env.reset(seed=seed))

    def _set_observation(self, observation: Any, info: dict[str, Any]) -> None:
        self.state = observation
        spaces = self.agent.spaces
        if self._index_spaces:
            raw_state = self._index_spaces.encode_state(observation)
            (self.state,) = self._index_spaces.problem.features.active(raw_state)
        elif spaces.has_ranges and not self.has_out_of_range_readings:
            self.has_out_of_range_readings = bool(
                spaces.count_out_of_range(np.array([spaces.encode_state(observation)]))
            )
        mask = info.get("action_mask")
        flags = [] if mask is None else mask.tolist()
        self.allowed_actions = (
            None
            if all(flags)
            else [action for action, flag in zip(self._env_actions, flags, strict=True) if flag]
        )

    def step(self) -> tuple[tuple[Any, Any, Any, Any], dict[str, Any]]:
        """Take one step, and return the positional and the keyword arguments for `observe`."""
        state = self.state
        action = self.agent.act(state, self.allowed_actions)
        observation, reward, terminated, truncated, info = self.env.step(self._env_actions[action])
        self._set_observation(observation, info)
        transition = state, action, reward, self.state
        reward = self.agent.spaces.parse_reward(reward)
        keywords: dict[str, Any] = {}
        if self.allowed_actions is not None:
            keywords["next_allowed"] = self.allowed_actions
        if (duration := read_duration(info)) != 1:
            keywords["duration"] = duration
        self.step_count += 1
        self.total_reward += reward
        self.total_duration += duration
        if terminated or truncated:
            self.episode_count += 1
            self.completed_episode_reward = self.total_reward
            keywords |= {"terminated": terminated, "truncated": truncated}
            self._set_observation(*self.env.reset())
        return transition, keywords

    def run(self, step_count: int) -> None:
        """Train a local agent for `step_count` more steps."""
        assert isinstance(self.agent, LocalAgent)
        for _ in range(step_count):
            transition, keywords = self.step()
            self.agent.observe(*transition, **keywords)

    async def stream_steps(
        self, total_steps: float, stop: asyncio.Event, max_rate: float | None = None
    ) -> None:
        """Train a remote agent until `total_steps` or `stop`, at `max_rate` steps per second."""
        assert isinstance(self.agent, Agent)
        next_step_time = time.monotonic()
        while self.step_count < total_steps and not stop.is_set():
            await self._stream_step(self.agent)
            await self.agent.wait_for_plan()
            if max_rate:
                next_step_time = max(next_step_time + 1 / max_rate, time.monotonic() - 0.1)
                if (delay := next_step_time - time.monotonic()) > 0.01:
                    await asyncio.sleep(delay)

    async def _stream_step(self, agent: Agent) -> None:
        transition, keywords = self.step()
        await agent.observe(*transition, **keywords)


class VectorSimulation(Simulation):
    """Counts each sub-environment's transition as a step, so it may overshoot a step limit."""

    def _reset_env(self, seed: int | None) -> None:
        assert isinstance(self.env, VectorEnvAdapter)
        self._vector_env = self.env.vector_env
        mode = self._vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._autoreset_mode = AutoresetMode(mode)
        self.state, self._info = self._vector_env.reset(seed=seed)
        self._returns = np.zeros(self._vector_env.num_envs)
        self._is_resetting = np.zeros(self._vector_env.num_envs, bool)

    def _step_vector(self) -> tuple[Any, ...]:
        """Step every sub-environment, and return the arguments for `observe_vector`."""
        states = copy.deepcopy(self.state)
        masks = self._info.get("action_mask")
        if masks is not None:  # a sub-environment that is about to reset may allow no action
            masks = [None if not row.any() else row for row in np.array([*masks], np.int8)]
        actions = self.agent.act_many(states, masks)
        env_actions = np.array([self._env_actions[action] for action in actions.tolist()])
        next_states, rewards, terminated, truncated, info = self._vector_env.step(env_actions)
        is_transition = ~self._is_resetting
        is_done = np.logical_or(terminated, truncated)
        has_duration = info.get("_duration", "duration" in info)
        durations = np.where(has_duration, info.get("duration", 1.0), 1.0)
        self.total_duration += float((durations * is_transition).sum())
        self.step_count += int(is_transition.sum())
        self.total_reward += float(rewards @ is_transition)
        self._returns += rewards * is_transition
        self.episode_count += int(is_done.sum())
        self.completed_episode_reward += float(self._returns @ is_done)
        self._returns[is_done] = 0
        self.state = next_states
        self._info = info
        self._is_resetting = is_done & (self._autoreset_mode == AutoresetMode.NEXT_STEP)
        has_autoreset = self._autoreset_mode != AutoresetMode.DISABLED
        if not has_autoreset and is_done.any():
            next_states = copy.deepcopy(next_states)
            self.state, self._info = self._vector_env.reset(options={"reset_mask": is_done})
            if (masks := info.get("action_mask")) is not None:
                reset_masks = self._info["action_mask"]
                self._info["action_mask"] = np.where(is_done[:, None], reset_masks, masks)
        return states, actions, rewards, next_states, terminated, truncated, info, has_autoreset

    def run(self, step_count: int) -> None:
        assert isinstance(self.agent, LocalAgent)
        total_steps = self.step_count + step_count
        while self.step_count < total_steps:
            self.agent.observe_vector(*self._step_vector())

    async def _stream_step(self, agent: Agent) -> None:
        await agent.observe_vector(*self._step_vector())


def make_simulation(env: Env, agent: Agent | LocalAgent, seed: int | None) -> Simulation:
    return (VectorSimulation if isinstance(env, VectorEnvAdapter) else Simulation)(env, agent, seed)


def _map_actions(env: Env, spaces: Spaces) -> dict[Any, int]:
    """Return the simulator's action for each of the agent's action labels."""
    actions = spaces.actions
    env_actions = read_actions(describe_actions(env))
    has_labels = isinstance(actions, LabelField) and isinstance(env_actions, LabelField)
    labels_differ = has_labels and actions.to_settings() != env_actions.to_settings()
    if actions.size != env_actions.size or labels_differ:
        raise RhostreamError(
            f"the agent's actions are {actions.to_settings()}, "
            f"the simulator's {env_actions.to_settings()}"
        )
    offset = int(getattr(env.action_space, "start", 0))
    return {actions.get_label(index): offset + index for index in range(actions.size)}


def _get_index_spaces(env: Env, spaces: Spaces) -> Spaces | None:
    """Return spaces that turn observations into state indices, if `spaces` has only a count."""
    field = spaces.fields.get("state")
    env_state = describe_state(env, "bins")
    if len(spaces.fields) > 1 or not isinstance(field, IntegerField) or len(env_state) == 1:
        return None
    env_spaces = Spaces({"state": env_state, "actions": 1})
    return env_spaces if env_spaces.problem.features.row_count == field.size else None
