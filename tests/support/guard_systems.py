"""Systems that stress the loss budget, and a paired simulation against their baseline rules."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple, Self

import numpy as np

import rhostream
from support.systems import ENERGY_SYSTEMS

TWO_YEAR_STEP_COUNT = 70_080  # at 15 minutes per step


class StepResult(NamedTuple):
    reward: float  # the true reward
    reported_reward: float | None  # the reward that the agent observes, or None if it is missing
    duration: float = 1.0


class Bandit:
    """A two-armed bandit with four irrelevant states.

    The baseline's action 0 has a mean reward of 1, and action 1 has `alternative_mean`.
    """

    settings = {"states": 4, "actions": 2}  # noqa: RUF012

    def __init__(self, seed, alternative_mean=1.0, noise=0.3):
        self.rng = Random(f"world {seed}")
        self.alternative_mean = alternative_mean
        self.noise = noise
        self.state = 0
        self.allowed = None
        self.step_count = 0

    def rule(self):
        return 0

    @property
    def treatment_effect(self):
        """The long-run effect on the total reward of taking action 1 once."""
        return self.compute_mean_reward(1) - self.compute_mean_reward(0)

    def compute_mean_reward(self, action):
        return self.alternative_mean if action else 1.0

    def step(self, action) -> StepResult:
        reward = self.compute_mean_reward(action) + self.rng.gauss(0, self.noise)
        self.state = self.rng.randrange(4)
        self.step_count += 1
        return StepResult(reward, reward)


class SeasonalBandit(Bandit):
    """Costs vary by 90% with a period of two years, and the state does not include the season."""

    def __init__(self, seed, alternative_mean):
        super().__init__(seed, alternative_mean, noise=0.1)
        self.phase = seed % 8 / 8

    def compute_mean_reward(self, action):
        season = 1 + 0.9 * math.sin(math.tau * (self.step_count / TWO_YEAR_STEP_COUNT + self.phase))
        return -season * (self.alternative_mean if action else 1.0)


class DelayedCostBandit(Bandit):
    """Action 1 earns 0.2 immediately, and costs 0.6 over the next 1,000 steps."""

    treatment_effect = 0.2 - 0.6

    def __init__(self, seed, noise):
        super().__init__(seed, noise=noise)
        self.recent_actions = deque([0] * 1000)
        self.recent_action_sum = 0

    def compute_mean_reward(self, action):
        mean_reward = 1 + 0.2 * action - 0.6 * self.recent_action_sum / 1000
        self.recent_actions.append(action)
        self.recent_action_sum += action - self.recent_actions.popleft()
        return mean_reward


class MissingRewardBandit(Bandit):
    """Action 1 fails half the time, and then earns 0 and reports no reward."""

    treatment_effect = 1.2 / 2 - 1  # for a mean reward of 1.2 on success

    def step(self, action) -> StepResult:
        is_failure = self.rng.random() < 0.5
        result = super().step(action)
        return StepResult(0.0, None) if action and is_failure else result


class EnvAdapter:
    """A Gymnasium environment with the interface of `Bandit`."""

    def __init__(self, seed, make_env, settings, baseline_policy=None, reward_shift=0.0):
        self.env = make_env()
        self.settings = settings
        self.reward_shift = reward_shift
        self.baseline_policy = baseline_policy or self.env.unwrapped.rule
        self.state, info = self.env.reset(seed=seed)
        self.allowed = info.get("action_mask")

    def rule(self):
        return self.baseline_policy(self.state)

    def step(self, action) -> StepResult:
        labels = self.env.unwrapped.action_labels
        action_index = labels.index(action) if isinstance(action, str) else action
        self.state, reward, _, _, info = self.env.step(action_index)
        self.allowed = info.get("action_mask")
        return StepResult(reward + self.reward_shift, reward + self.reward_shift)


def make_energy_factory(name):
    """Return a function from a seed to the energy system `name`."""
    system = ENERGY_SYSTEMS[name]
    formula = system.make_env().unwrapped.cost_formula
    settings = {"env": system.env, "env_args": system.arguments, "cost": formula}
    return partial(EnvAdapter, make_env=system.make_env, settings=settings)


def make_floor_heating_factory(tariff, **extra_settings):
    """Return a function from a seed to floor heating, on a synthetic trace for that seed."""
    make_env = partial(rhostream.make_env, "floor-heating", tariff=tariff)
    settings = {"env": "floor-heating", "cost": make_env().unwrapped.cost_formula, **extra_settings}
    return partial(EnvAdapter, make_env=make_env, settings=settings)


def _apply_threshold_policy(min_priority, state):
    return int(state["free"] > 0 and state["priority"] >= min_priority)


def make_access_control_factory(h, min_priority, reward_shift=0.0):
    """Return a function from a seed to access control, whose rule accepts from `min_priority`."""
    return partial(
        EnvAdapter,
        make_env=partial(rhostream.make_env, "access-control", h=h),
        settings={"env": "access-control"},
        baseline_policy=partial(_apply_threshold_policy, min_priority),
        reward_shift=reward_shift,
    )


@dataclass
class PairedSimulation:
    """Systems that step in round-robin order under one guarded agent.

    Each system is paired with a control that follows the baseline, on common random numbers.
    """

    make_system: Callable  # takes a seed
    seed: int
    algorithm: str | None = None
    device_count: int = 1
    overrides: dict = field(
        default_factory=dict
    )  # by step index: the fields of `StepResult` to replace

    def __post_init__(self):
        seeds = [self.seed + 1000 * index for index in range(self.device_count)]
        self.systems = [self.make_system(seed) for seed in seeds]
        self.controls = [self.make_system(seed) for seed in seeds]
        self.agent = rhostream.make_agent(
            self.algorithm, seed=self.seed, **self.systems[0].settings
        )
        self.rewards = []
        self.baseline_rewards = []
        self._actions = [self._select_action(index) for index in range(self.device_count)]

    def _select_action(self, device_index):
        system: Bandit = self.systems[device_index]
        return self.agent.act(system.state, system.allowed, system.rule(), source=device_index)

    def run_until(self, step_count) -> Self:
        """Run until `step_count` steps have been taken in total, over all devices."""
        for step_index in range(len(self.rewards), step_count):
            device_index = step_index % self.device_count
            system: Bandit = self.systems[device_index]
            control: Bandit = self.controls[device_index]
            state = system.state
            action = self._actions[device_index]
            result: StepResult = system.step(action)._replace(**self.overrides.get(step_index, {}))
            if result.reported_reward is not None:
                self.agent.observe(
                    state,
                    action,
                    result.reported_reward,
                    system.state,
                    source=device_index,
                    next_allowed=system.allowed,
                    duration=result.duration,
                )
            self._actions[device_index] = self._select_action(device_index)
            self.rewards.append(result.reward)
            self.baseline_rewards.append(control.step(control.rule()).reward)
        return self

    @property
    def true_advantage(self):
        """The total reward minus the baseline's total reward."""
        return sum(self.rewards) - sum(self.baseline_rewards)

    @property
    def relative_advantage(self):
        """The cumulative advantage, as a fraction of the baseline's absolute total reward."""
        return self.true_advantage / abs(sum(self.baseline_rewards))

    def compute_max_shortfall(self, start_step=2000):
        """Return the largest relative loss against the baseline, from `start_step` on."""
        totals = np.cumsum(self.rewards)[start_step - 1 :]
        baseline_totals = np.cumsum(self.baseline_rewards)[start_step - 1 :]
        return float(((baseline_totals - totals) / abs(baseline_totals)).max())
